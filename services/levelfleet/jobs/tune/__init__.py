"""A search for the best values of a train job's fields."""
