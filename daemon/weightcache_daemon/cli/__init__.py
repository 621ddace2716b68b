"""The `weightcache` command."""

import os

# As this process got it, for the commands that it starts.
ENVIRONMENT = dict(os.environ)

# Before gRPC is imported: it would add lines of its own to a failure that we report in one.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
