"""The fully connected CRF as a torch layer."""
