"""The home folder: its SQLite database, and the files of its jobs. All SQL is here."""
