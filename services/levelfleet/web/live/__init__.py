"""The page that a running cluster serves."""
