"""`--compat NAME`: the flags, variables, files and defaults of the broker that is replaced."""
