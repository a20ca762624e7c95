"""Auxiliary losses and bonuses. Each is one folder, and any agent can take several."""
