"""A behaviour-cloning loss."""
