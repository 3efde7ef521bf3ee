"""What all gRPC services share: the server, reading requests, and letting them in."""

import os

# Its C core would write lines of its own among the JSON logs. It reads this when it is imported.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
