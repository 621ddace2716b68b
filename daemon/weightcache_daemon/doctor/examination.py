"""The checks, in the order in which an engine would meet their faults."""

from collections.abc import Iterator

from weightcache.devices import gpu_ids
from weightcache.errors import SettingsError, WeightCacheError
from weightcache.protocol import messages as pb
from weightcache.protocol.command_lines.dialects import NATIVE
from weightcache.protocol.status import shard_name
from weightcache_daemon.doctor import mapping, reach, sharing, versions
from weightcache_daemon.doctor.findings import Check, FaultError, Finding, Verdict


def examine(socket_dir: str | None, component: str | None, rank: int | None) -> Iterator[Finding]:
    """Ends at a fault that hides what lies behind it."""
    try:
        yield from _checks(socket_dir, component, rank)
    except FaultError as fault:
        yield fault.finding
    except SettingsError:
        raise
    except WeightCacheError as error:  # it was ready a moment ago
        yield Finding(Check.KEEPER, Verdict.FAILED, str(error), "run this again once it is ready")


def _checks(socket_dir: str | None, component: str | None, rank: int | None) -> Iterator[Finding]:
    folder = reach.locate(socket_dir)
    status = reach.ask(folder)
    yield Finding(Check.SOCKET, Verdict.OK, f"a keeper answers at {folder.path}")
    yield versions.release(status)
    yield reach.readiness(status)
    yield reach.admission(folder, status)
    shards = _chosen(status, component, rank)
    if status.config.transport == "ipc":
        yield sharing.namespaces(folder)
    everything = component is None and rank is None
    if gpus := gpu_ids(status.config.gpus if everything else (shard.device for shard in shards)):
        yield sharing.gpus(gpus)
    if status.config.engine in NATIVE:
        detail = f"only {status.config.engine} itself can map what its own daemon holds"
        yield Finding(Check.MAPPING, Verdict.SKIPPED, detail)
        return
    for shard in shards:
        yield from mapping.try_shard(folder, shard)


def _chosen(status: pb.Status, component: str | None, rank: int | None) -> list[pb.ShardStatus]:
    served = [shard for shard in status.shards if not shard.retired]
    chosen = [
        shard
        for shard in served
        if component in (None, shard.key.component) and rank in (None, shard.key.rank)
    ]
    if not chosen:
        names = ", ".join(shard_name(shard.key) for shard in served)
        raise SettingsError(f"--component and --rank match nothing; the keeper has {names}")
    return chosen
