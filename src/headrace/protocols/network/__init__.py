"""The sockets of every protocol, on the broker's own event loop, under one set of limits.

A `listener` accepts connections on one port, and takes them through any `tls` handshake. Each
becomes a `client_socket`, which carries bytes to and from its protocol's `Connection`, a state
machine that knows no socket. The socket charges what the two of them hold to the broker's
`BufferBudget`. `open_sockets` has the sockets of all listeners. It tells each one how long it has
been silent, and decides who must go when `max_connections` is reached.
"""
