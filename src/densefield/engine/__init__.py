"""The CPU engine: the Gaussian filters and mean-field inference on NumPy arrays. Nothing here imports torch."""
