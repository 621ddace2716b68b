"""A real lease on a shard, and a real mapping of it."""

import contextlib
import importlib.util
from collections.abc import Iterator

from weightcache.client.attachment import map_shard
from weightcache.client.lease import Lease
from weightcache.errors import DeviceError, ProtocolError, out_of_memory, summary
from weightcache.memory import devices
from weightcache.memory.devices.host import HOST_ID
from weightcache.protocol import manifest as manifests
from weightcache.protocol import messages as pb
from weightcache.protocol.sockets import SocketDir
from weightcache.protocol.status import format_bytes, shard_name
from weightcache_daemon.builder.verify import is_intact
from weightcache_daemon.cli.checks import sharing, versions
from weightcache_daemon.cli.checks.findings import Check, FaultError, Finding, Grade, keeper_command

_GRANT_SECONDS = 10.0


def try_shard(folder: SocketDir, shard: pb.ShardStatus) -> Iterator[Finding]:
    key = shard.key
    if shard.parked:  # waking it could park another
        detail = f"{shard_name(key)} is parked"
        yield Finding(Check.MAPPING, Grade.SKIPPED, detail, keeper_command(f"wake {key.component}"))
        return
    wanted = pb.Acquire(component=key.component, rank=key.rank)
    with contextlib.closing(Lease(folder, wanted, _GRANT_SECONDS)) as lease:
        manifest = lease.published.manifest
        if finding := versions.engine(manifest):
            yield finding
        yield from map(sharing.gpu, devices.gpu_ids([manifests.engine_device(manifest)]))
        yield _read(lease)
        yield _make_tensors(lease)


def _read(lease: Lease) -> Finding:
    manifest = lease.published.manifest
    name, size = shard_name(manifest.key), format_bytes(manifests.resident_bytes(manifest))
    try:
        intact = is_intact(lease.published, lease.descriptors)
    except ProtocolError:  # a later release's transport or dtype
        raise
    except Exception as error:  # bindings that do not match their driver raise anything
        raise _too_little(manifest, error) or _unmappable(manifest, error) from None
    if not intact:
        remedy = f"run {keeper_command('verify')}, which has it loaded again, and restart the engines"
        return Finding(Check.MAPPING, Grade.FAILED, f"{name} has been written to", remedy)
    return Finding(Check.MAPPING, Grade.OK, f"{name}: {size} mapped and read, and the digests match")


def _make_tensors(lease: Lease) -> Finding:
    if not importlib.util.find_spec("torch"):
        remedy = "run this where the engine runs, or install torch"
        return Finding(Check.TORCH, Grade.WARNING, "it is not installed, and an engine needs it", remedy)
    name = shard_name(lease.published.manifest.key)
    try:
        import torch

        cache = map_shard(lease.published, lease.descriptors)
        torch.empty(1, device=cache.runs_on)  # the host tier's mapping has not touched its GPU
    except Exception as error:  # a broken torch raises anything
        remedy = "install the build of torch that the keeper has"
        unusable = FaultError(Check.TORCH, f"it cannot use {name}: {summary(error)}", remedy)
        raise _too_little(lease.published.manifest, error) or unusable from None
    return Finding(Check.TORCH, Grade.OK, f"{name}: {len(cache.tensors)} tensors on {cache.device}")


def _too_little(manifest: pb.Manifest, error: Exception) -> FaultError | None:
    said = getattr(error, "reason", None) == DeviceError.OUT_OF_MEMORY
    # With the segments mapped, there may be no room left for a thread's stack.
    if not (said or out_of_memory(error) or "can't start new thread" in str(error)):
        return None
    size, cause = format_bytes(manifests.resident_bytes(manifest)), summary(error).partition("; ")[0]
    remedy = (
        f"raise this process's limit on address space (ulimit -v) by {size}"
        if manifest.device == HOST_ID and "CUDA" not in cause
        else "free about 1GiB of the GPU for a CUDA context; an engine that runs may hold all the rest"
    )
    return FaultError(Check.MEMORY, f"there is too little to map {shard_name(manifest.key)}: {cause}", remedy)


def _unmappable(manifest: pb.Manifest, error: Exception) -> FaultError:
    remedy = (
        "check what a sandbox or a security policy lets this process map"
        if manifest.device == HOST_ID
        else "check that `nvidia-smi` works here, and that cuda-bindings is no newer than the driver"
    )
    return FaultError(Check.MAPPING, f"{shard_name(manifest.key)} cannot be mapped: {summary(error)}", remedy)
