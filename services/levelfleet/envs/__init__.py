"""A folder for each env family, behind one batched interface."""
