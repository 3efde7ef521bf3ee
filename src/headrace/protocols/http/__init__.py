"""What all HTTP routes share, and gRPC with them.

`http1` and `http2` turn a socket's bytes into an `HttpRequest` (`request`), and pass it to the
`gateway`. That finds the route (`routing`), refuses pages of other sites (`origin_checks`), opens a
session for the caller's key, and runs the route's handler, which gives a `Response`. If it raises,
the route turns the error into a response in its own protocol's form.

`health`, `metrics` and `dashboard` are the routes that belong to no one protocol.
"""
