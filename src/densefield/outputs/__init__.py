"""Write results safely, and show progress."""
