"""The `search` agent: find a way through a level, tidy it, and teach it to a network."""
