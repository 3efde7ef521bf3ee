"""What all HTTP routes share.

`server` accepts connections and passes each request to the ASGI application in `gateway`. That
finds the route (`routing`), refuses pages of other sites (`origin_checks`), opens a session for the
caller's key, and gives the route's handler an `HttpRequest` (`request`). The handler returns a
`Response`. If it raises, the route turns the error into a response in its own protocol's form.

`health`, `metrics` and `dashboard` are the routes that belong to no one protocol.
"""
