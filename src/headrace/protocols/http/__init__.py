"""What all HTTP routes share: the server, routing, reading requests, and letting them in."""
