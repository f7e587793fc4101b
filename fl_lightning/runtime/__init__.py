"""Workers, summation, client state and checkpoints."""
