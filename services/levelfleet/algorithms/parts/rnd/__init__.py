"""Random network distillation."""
