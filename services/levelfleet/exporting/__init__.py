"""Policies, replays, videos and metrics in the formats of other tools."""

MAX_VIDEO_STEPS = 2000
