"""Returns and losses as pure functions, and one file per agent."""
