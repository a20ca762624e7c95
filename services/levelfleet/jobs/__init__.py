"""A folder for each kind of job: its spec, its planning, its work and its outcome."""
