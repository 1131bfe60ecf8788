"""`refine`: a CRF on any model's output."""
