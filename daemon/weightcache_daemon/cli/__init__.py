"""The `weightcache` command."""

import os

# Before gRPC is imported: it would add lines of its own to a failure that we report in one.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
