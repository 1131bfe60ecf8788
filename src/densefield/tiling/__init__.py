"""Run work tile by tile, here or on a cluster, and resume it."""
