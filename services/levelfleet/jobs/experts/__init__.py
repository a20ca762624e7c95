"""One policy for each level."""
