"""Copies a shard's segments between a GPU and host memory. The old copy is left as it is."""

import time
from collections.abc import Iterator, Sequence
from itertools import islice

from weightcache.errors import DeviceError
from weightcache.memory import devices, transports
from weightcache.memory.devices.host import host_room
from weightcache.memory.transports import DEVICE_KINDS, PINNED, Handle
from weightcache.protocol import messages as pb
from weightcache.protocol.manifest import engine_device, resident_bytes
from weightcache.protocol.status import format_bytes

_PIECE_BYTES = 1 << 30
_MOST_PIECES = 128  # their descriptors must fit in one frame


def move(order: pb.BuilderOrder, descriptors: Sequence[int]) -> tuple[pb.Moved, list[int]]:
    manifest = order.resident.manifest
    needed = order.host_use.needed_bytes
    if DEVICE_KINDS.get(order.transport) != "cuda" and needed > (
        room := host_room(order.host_use.held_bytes)
    ):
        raise DeviceError(
            f"it needs {format_bytes(needed)} of host memory, and {format_bytes(room)} is left; give it more",
            reason=DeviceError.OUT_OF_MEMORY,
        )
    device = devices.find(engine_device(manifest))
    source, target = (transports.create(name, device) for name in (manifest.transport, order.transport))
    start = time.perf_counter()
    handles: Iterator[Handle] = iter(descriptors) if descriptors else iter(order.resident.ipc_handles)
    allocations, mappings = [], []

    def map_piece(handle: Handle, size: int) -> int:
        mappings.append(source.map(handle, size))
        return mappings[-1].address

    for segment in manifest.segments:
        old, new = (_cuts(manifest, segment.size, name) for name in (manifest.transport, order.transport))
        sources = (map_piece(handle, size) for size, handle in zip(old, handles, strict=False))
        targets = [target.allocate(size) for size in new]
        allocations += targets
        steps = old if len(old) > len(new) else new
        ends = _places((each.address for each in targets), len(new), steps), _places(sources, len(old), steps)
        for to, origin, size in zip(*ends, steps, strict=True):
            device.copy(to, origin, size)
    device.wait()
    exported = [each.export() for each in allocations]
    if any(isinstance(each, bytes) for each in exported):  # it stays as their owner, and must not keep both
        for mapping in mappings:
            mapping.close()
    moved = pb.Moved(
        ipc_handles=[each for each in exported if isinstance(each, bytes)],
        seconds=time.perf_counter() - start,
    )
    return moved, [each for each in exported if isinstance(each, int)]


def _cuts(manifest: pb.Manifest, size: int, transport: str) -> list[int]:
    """Pinned memory is slow to map, so it comes in pieces: each is mapped while the last is copied."""
    if transport != PINNED:
        return [size]
    step = _PIECE_BYTES * -(-resident_bytes(manifest) // (_PIECE_BYTES * _MOST_PIECES))
    return [min(step, size - start) for start in range(0, size, step)]


def _places(addresses: Iterator[int], count: int, steps: Sequence[int]) -> Iterator[int]:
    """Each step's address, in a segment that is either whole or cut into those steps."""
    if count > 1:
        yield from islice(addresses, count)
        return
    address = next(addresses)
    for size in steps:
        yield address
        address += size
