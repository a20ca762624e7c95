"""Places tasks on workers."""
