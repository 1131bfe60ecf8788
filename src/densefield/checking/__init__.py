"""`check`: find what is wrong with a data set."""
