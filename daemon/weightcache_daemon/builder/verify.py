"""Decides whether memory that an engine hands back may be served again."""

from collections.abc import Sequence
from contextlib import ExitStack

from weightcache import devices, transports
from weightcache.errors import WeightCacheError
from weightcache.protocol import manifest as manifests
from weightcache.protocol import messages as pb
from weightcache_daemon.builder.fill import digest_resident
from weightcache_daemon.settings import Config


def objection_to(manifest: pb.Manifest, descriptors: Sequence[int], config: Config) -> str | None:
    """None only if a load with this config would give these very bytes."""
    if (manifest.transport, manifest.device) != (config.transport, config.device):
        return f"they are in {manifest.transport} memory on {manifest.device}"
    if manifest.fingerprint != config.fingerprint(manifest.fingerprint.dtype):
        return "the model, its files or the engine have changed"
    if len(descriptors) != len(manifest.segments):
        return f"it sent {len(descriptors)} descriptors for {len(manifest.segments)} segments"
    try:
        manifests.check(manifest)
        digests = _digests(manifest, descriptors)
    except WeightCacheError as error:
        return str(error)
    if digests != [segment.digest for segment in manifest.segments]:
        return "their bytes do not match the manifest's digests"
    return None


def _digests(manifest: pb.Manifest, descriptors: Sequence[int]) -> list[str]:
    device = devices.find(manifest.device)
    transport = transports.create(manifest.transport, device)
    sizes = [segment.size for segment in manifest.segments]
    with ExitStack() as stack:
        addresses = []
        for mapping in map(transport.map, descriptors, sizes):
            stack.callback(mapping.close)
            addresses.append(mapping.address)
        return digest_resident(device, sizes, addresses, manifest.digest_block_bytes)
