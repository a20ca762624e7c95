"""Phasic policy gradient."""
