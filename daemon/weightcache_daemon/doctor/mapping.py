"""A real lease on a shard, and a real mapping of it."""

import contextlib
import importlib.util
from collections.abc import Iterator

from weightcache import rpc
from weightcache.attachment import map_shard
from weightcache.errors import ProtocolError
from weightcache.lease import Lease
from weightcache.protocol import manifest as manifests
from weightcache.protocol import messages as pb
from weightcache.protocol.services import GET_MANIFEST
from weightcache.protocol.sockets import SocketDir
from weightcache.protocol.status import format_bytes, shard_name
from weightcache_daemon.builder.verify import is_intact
from weightcache_daemon.doctor import versions
from weightcache_daemon.doctor.findings import Check, FaultError, Finding, Verdict, here
from weightcache_daemon.errors import out_of_memory, summary

_GRANT_SECONDS = 10.0


def try_shard(folder: SocketDir, shard: pb.ShardStatus) -> Iterator[Finding]:
    key = shard.key
    if shard.parked:  # waking it could park another
        detail = f"{shard_name(key)} is parked"
        yield Finding(Check.MAPPING, Verdict.SKIPPED, detail, f"`weightcache wake {key.component}` first")
        return
    wanted = pb.Acquire(component=key.component, rank=key.rank, with_manifest=True)
    with contextlib.closing(Lease(folder, wanted, _GRANT_SECONDS)) as lease:
        reply = lease.published or rpc.call(folder, GET_MANIFEST, pb.ManifestRequest(ticket=lease.ticket))
        try:
            manifests.check_outline(reply.manifest)
        except ProtocolError as error:
            raise versions.incompatible(error) from None
        if finding := versions.engine(reply.manifest):
            yield finding
        yield _read(reply, lease)
        yield _make_tensors(reply, lease)


def _read(reply: pb.ManifestReply, lease: Lease) -> Finding:
    manifest = reply.manifest
    name, size = shard_name(manifest.key), format_bytes(manifests.resident_bytes(manifest))
    try:
        intact = is_intact(reply, lease.descriptors)
    except Exception as error:  # bindings that do not match their driver raise anything
        raise _unmappable(manifest, error) from None
    if not intact:
        remedy = "run `weightcache verify`, which has the keeper load it again, and restart the engines"
        return Finding(Check.MAPPING, Verdict.FAILED, f"{name} has been written to", remedy)
    return Finding(Check.MAPPING, Verdict.OK, f"{name}: {size} mapped and read, and the digests match")


def _make_tensors(reply: pb.ManifestReply, lease: Lease) -> Finding:
    if not importlib.util.find_spec("torch"):
        remedy = "run this where the engine runs, or install torch"
        return Finding(Check.TORCH, Verdict.WARNING, "it is not installed, and an engine needs it", remedy)
    name = shard_name(reply.manifest.key)
    try:
        cache = map_shard(reply, lease.descriptors)
    except Exception as error:  # a broken torch raises anything
        remedy = "install the build of torch that the keeper has"
        raise FaultError(Check.TORCH, f"it cannot use {name}: {summary(error)}", remedy) from None
    return Finding(Check.TORCH, Verdict.OK, f"{name}: {len(cache.tensors)} tensors on {cache.device}")


def _unmappable(manifest: pb.Manifest, error: Exception) -> FaultError:
    name, size = shard_name(manifest.key), format_bytes(manifests.resident_bytes(manifest))
    # With the segments mapped, there may be no room left for a thread's stack.
    if out_of_memory(error) or "can't start new thread" in str(error):
        remedy = (
            f"raise this process's limit on address space (ulimit -v) by {size}"
            if manifest.transport == "memfd"
            else "free about 1GiB of the GPU for a CUDA context; an engine that runs may hold all the rest"
        )
        cause = summary(error).partition("; ")[0]
        return FaultError(Check.MEMORY, f"there is too little to map {name}: {cause}", remedy)
    remedy = here(
        machine="check `nvidia-smi` here, and restart `weightcache serve`",
        pod="check `nvidia-smi` in this pod, and delete the daemon pod",
    )
    return FaultError(Check.MAPPING, f"{name} cannot be mapped: {summary(error)}", remedy)
