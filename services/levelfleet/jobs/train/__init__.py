"""One policy for many levels."""
