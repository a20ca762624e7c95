"""Users' own code: how it is named, collected into a snapshot, and run from one."""
