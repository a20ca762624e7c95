"""Actors step envs with a copy of the policy, and send unrolls to a learner."""
