"""What all gRPC services share. gRPC is HTTP/2 with a few conventions, so a method is a route.

`framing` has those conventions: the prefix of a message, compression, deadlines and statuses.
`service` turns a service's handlers into routes, and `call` is what the handler of a stream reads
from and writes to. `deliveries` sends a queue's messages on one. `health` and `reflection` are the
standard services.
"""
