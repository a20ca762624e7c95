"""Reading and checking specs, and the registry of all that they can name."""
