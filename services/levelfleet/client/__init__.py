"""The Python client, and serial runs."""
