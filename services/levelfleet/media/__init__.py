"""Games as people see them: videos, and the window to play in."""

MAX_VIDEO_STEPS = 2000
