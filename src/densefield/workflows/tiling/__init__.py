"""Prediction and refinement, tile by tile, for images that do not fit in memory."""
