"""Digests of runs of bytes that are in a device's memory."""

import logging
from collections.abc import Sequence

from weightcache.errors import DeviceError
from weightcache.memory import digests
from weightcache.memory.devices import Device, Digester, Place
from weightcache.memory.threads import spread

log = logging.getLogger(__name__)


def digest(device: Device, digester: Digester | None, runs: Sequence[Place]) -> list[bytes]:
    """What the device cannot digest itself is read back."""
    found: dict[Place, bytes] = {}
    if digester and (taken := list(filter(digester.takes, runs))):
        try:
            found.update(zip(taken, digester.digest(taken), strict=True))
        except DeviceError as error:
            log.warning("Digesting on the host, which is slower: %s", error)
    rest = [run for run in runs if run not in found]

    def read_back(_: None, chunk: digests.Chunk) -> bytes:
        with lane.read(rest[chunk.run].address + chunk.start, chunk.size) as view:
            return digests.combine([view])

    sizes = [run.size for run in rest]
    with device.lane(digests.CHUNK_BYTES) as lane:
        read = spread(digests.chunks(sizes), device.current, read_back)
    found.update(zip(rest, digests.from_chunks(sizes, read), strict=True))
    return [found[run] for run in runs]
