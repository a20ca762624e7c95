"""`levelfleet play`: a window in which a person and a policy take turns."""
