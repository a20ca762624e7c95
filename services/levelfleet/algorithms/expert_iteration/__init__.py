"""Expert iteration: a policy plays, and search says what it should have done."""
