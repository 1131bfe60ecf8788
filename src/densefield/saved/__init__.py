"""A trained model, and the folder that it is kept in."""
