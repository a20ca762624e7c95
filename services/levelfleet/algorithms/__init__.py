"""Returns and losses as pure functions, and a folder for each agent."""
