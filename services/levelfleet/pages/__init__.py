"""What the live page, reports and notebooks show of jobs."""
