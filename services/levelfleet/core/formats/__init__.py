"""The files that Levelfleet stores. Each carries a version."""
