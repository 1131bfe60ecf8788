"""`simulate`: make training scans from binary volumes."""
