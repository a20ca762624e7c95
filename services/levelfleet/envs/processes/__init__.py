"""Steps an env's slots in worker processes."""
