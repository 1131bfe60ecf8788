"""The parts of `train`: options and presets, planning, the schedule, the loop and its checkpoint."""
