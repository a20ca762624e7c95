"""A learner's end of the unroll streams, and teams of learners."""
