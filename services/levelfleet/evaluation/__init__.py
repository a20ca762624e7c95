"""Playing a policy to measure it."""
