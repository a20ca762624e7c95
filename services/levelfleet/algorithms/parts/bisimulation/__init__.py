"""Deep bisimulation for control."""
