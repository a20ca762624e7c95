"""Actors and learners, with no transport in them, so that they also run in one process."""
