"""Neural Episodic Control."""
