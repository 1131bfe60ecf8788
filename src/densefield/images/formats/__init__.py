"""A reader for each file format and, where results can be stored in it, a writer."""
