"""Contrastive unsupervised representations."""
