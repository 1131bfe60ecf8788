"""Bring a scan to a model's intensity scale and grid, and its scores back."""
