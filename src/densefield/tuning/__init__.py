"""`tune`: search for the CRF that best refines a model's outputs."""
