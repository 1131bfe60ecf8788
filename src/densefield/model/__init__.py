"""A trained model: what it is, how it segments a scan, and the folder that stores it."""
