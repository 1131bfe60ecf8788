"""`fit` and `train`: fit a model to labelled scans."""
