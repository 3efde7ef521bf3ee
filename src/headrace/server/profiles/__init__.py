"""`--compat NAME`: the flags, variables, files and defaults of the broker that is replaced.

`choice` picks one of the four modules by its name. That module reads the other broker's settings
into a `Profile`, which the configuration takes as further sources.
"""
