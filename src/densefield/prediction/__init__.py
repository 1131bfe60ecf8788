"""`predict`: segment files with a trained model."""
