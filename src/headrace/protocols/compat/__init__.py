"""Translators for the clients of four other brokers.

Each package follows its broker's routes, replies and error texts, since existing clients depend on
them. All four are always served. `server.profiles` adds each one's flags, variables and defaults.
"""
