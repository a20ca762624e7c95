"""Clusters of clips."""
