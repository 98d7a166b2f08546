"""One pass over a traced program, which replaces parts of it by rules that `ops` registers."""
