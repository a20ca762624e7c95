"""Auxiliary losses and bonuses. Each is one file, and any agent can take several."""
