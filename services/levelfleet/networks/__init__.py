"""Encoders, heads and the policy file."""
