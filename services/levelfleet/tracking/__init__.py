"""A job's metrics: the file that holds them, and their copies for other tools."""
