"""The parts of `train`: settings, planning, the loss, the schedule, the loop and its checkpoint."""
