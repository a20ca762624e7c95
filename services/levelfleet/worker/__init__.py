"""Long-lived processes that carry out a coordinator's orders as actors or learners."""
