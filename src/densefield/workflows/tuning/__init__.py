"""The parts of `tune`."""
