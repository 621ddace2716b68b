"""The `weightcache` command."""

import logging
import os
from typing import TextIO

# As this process got it, for the commands that it starts.
ENVIRONMENT = dict(os.environ)

# Before gRPC is imported: it would add lines of its own to a failure that we report in one.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")


def log_to(stream: TextIO) -> None:
    log = logging.getLogger("weightcache_daemon")
    log.addHandler(logging.StreamHandler(stream))
    log.setLevel(logging.INFO)
