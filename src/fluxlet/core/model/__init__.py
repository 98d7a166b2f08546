"""`Module`, and what applies to a whole model: modes, paths, state and printing."""
