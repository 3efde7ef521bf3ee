"""What each request may do, and which records it commits.

`planning` gives the shape that all rules have. The docstring of `headrace.core` lists the modules.
"""
