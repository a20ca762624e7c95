"""What lets a spec name users' losses, bonuses and agents with no spec class of their own."""
