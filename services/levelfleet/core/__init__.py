"""What every layer shares: errors, levels, spaces, unrolls and the stored formats."""
