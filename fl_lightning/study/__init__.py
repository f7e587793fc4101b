"""Studies: expanding a grid, running it, and reporting on it."""
