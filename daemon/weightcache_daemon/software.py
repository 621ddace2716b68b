"""Facts about this process, which `doctor` compares with its keeper's."""

import os
from contextlib import suppress
from importlib import metadata

from weightcache.protocol import messages as pb


def installed(distribution: str) -> str:
    """Its version, or nothing."""
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return ""


def own_namespaces() -> pb.Namespaces:
    with suppress(OSError):
        return pb.Namespaces(ipc=os.readlink("/proc/self/ns/ipc"), pid=os.readlink("/proc/self/ns/pid"))
    return pb.Namespaces()


# Read once: an upgrade on disk does not change a keeper that runs.
VERSION = installed("weightcache")
