"""Bring a scan to a model's intensity scale and grid, and its scores back.

`pipeline` crops, normalises by `intensities`, and resamples. `outliers` and `statistics` measure a channel whole or in
parts with the same result, so that tiles agree. `summary` gives the figures by which a scan on another scale is told.
"""
