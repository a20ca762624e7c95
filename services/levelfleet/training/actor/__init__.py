"""Plays shards with a copy of the policy, and records unrolls."""
