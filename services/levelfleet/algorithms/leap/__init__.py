"""LEAP: a planner over subgoals from a VAE."""
