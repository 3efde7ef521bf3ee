"""What all gRPC services share.

`server` runs grpcio on the broker's event loop, with the standard health and reflection services.
`gateway` opens a session for each call, checks its key before any request is read, and runs the
service's handler.
"""

import os

# Its C core would write lines of its own among the JSON logs. It reads this when it is imported.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
