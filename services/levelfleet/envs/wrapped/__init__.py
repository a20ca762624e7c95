"""Gymnasium's wrappers, around an env of any family."""
