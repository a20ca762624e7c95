"""RLlib's own algorithms as agents. They need Ray, so they live with the workers."""
