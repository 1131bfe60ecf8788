"""`evaluate`: score label maps against their references."""
