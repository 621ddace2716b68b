"""The `weightcache` command."""

import logging
import os
from typing import TextIO

from weightcache.protocol.status import printable

# As this process got it, for the commands that it starts.
ENVIRONMENT = dict(os.environ)

# Before gRPC is imported: it would add lines of its own to a failure that we report in one.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")


class _OneLine(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:  # noqa: N802
        return printable(record.message)


def log_to(stream: TextIO) -> None:
    (handler := logging.StreamHandler(stream)).setFormatter(_OneLine())
    log = logging.getLogger("weightcache_daemon")
    log.addHandler(handler)
    log.setLevel(logging.INFO)
