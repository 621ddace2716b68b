"""Digests of chunks that are in a device's memory."""

import logging
from collections.abc import Sequence

from weightcache.errors import DeviceError
from weightcache.memory import digests
from weightcache.memory.devices import Device, Digester, Place
from weightcache.memory.threads import spread

log = logging.getLogger(__name__)


def digest(device: Device, digester: Digester | None, places: Sequence[Place]) -> list[bytes]:
    """What the device cannot digest itself is read back."""
    found: dict[Place, bytes] = {}
    if digester and (taken := list(filter(digester.takes, places))):
        try:
            found.update(zip(taken, digester.digest(taken), strict=True))
        except DeviceError as error:
            log.warning("Digesting on the host, which is slower: %s", error)
    rest = [place for place in places if place not in found]
    read = spread(
        rest, lambda: device.lane(digests.CHUNK_BYTES), lambda lane, at: digests.combine([lane.read(*at)])
    )
    found.update(zip(rest, read, strict=True))
    return [found[place] for place in places]
