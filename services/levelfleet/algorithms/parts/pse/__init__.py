"""Policy similarity embeddings."""
