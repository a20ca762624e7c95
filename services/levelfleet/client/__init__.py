"""The client, the command line, and serial runs."""
