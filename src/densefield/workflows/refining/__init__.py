"""The parts of `refine`, which `tune` shares."""
