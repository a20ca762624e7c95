"""Policies and replays in the formats of other tools."""
