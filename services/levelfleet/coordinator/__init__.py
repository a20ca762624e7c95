"""The coordinator owns the home folder, serves the API and schedules tasks."""
