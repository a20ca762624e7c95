"""Several jobs in one spec."""
