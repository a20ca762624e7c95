"""Gymnasium envs as people write them: their spaces, their observations, and one env in play."""
