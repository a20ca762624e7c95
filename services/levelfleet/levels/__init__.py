"""Sets of levels, and the order in which they are played."""
