"""`fl.jit`: compiled programs, and choosing the one that fits a call."""
