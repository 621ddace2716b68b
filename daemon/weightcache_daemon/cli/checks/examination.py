"""The checks, in the order in which an engine would meet their faults."""

from collections.abc import Iterator

from weightcache.errors import CacheMissError, ProtocolError, SettingsError, UnavailableError
from weightcache.protocol import messages as pb
from weightcache.protocol.sockets import SocketDir
from weightcache.protocol.status import shard_name
from weightcache_daemon.cli.checks import mapping, reach, sharing, versions
from weightcache_daemon.cli.checks.findings import Check, FaultError, Finding, Grade


def examine(socket_dir: str | None, component: str | None, rank: int | None) -> Iterator[Finding]:
    """Ends at a fault that hides what lies behind it."""
    try:
        yield from _checks(socket_dir, component, rank)
    except FaultError as fault:
        yield fault.finding


def _checks(socket_dir: str | None, component: str | None, rank: int | None) -> Iterator[Finding]:
    folder = reach.locate(socket_dir)
    status = reach.ask(folder)
    yield Finding(Check.SOCKET, Grade.OK, f"a keeper answers at {folder.path}")
    yield versions.release(status)
    yield reach.readiness(status)
    if missed := reach.misses(status):
        yield missed
    try:
        yield from _as_an_engine(folder, status, component, rank)
    except ProtocolError as error:
        raise versions.incompatible(error) from None
    except (CacheMissError, UnavailableError) as error:
        reach.readiness(reach.ask(folder))  # it was ready, but a lease can start a reload
        raise FaultError(Check.KEEPER, str(error), "run this again") from None


def _as_an_engine(
    folder: SocketDir, status: pb.Status, component: str | None, rank: int | None
) -> Iterator[Finding]:
    yield reach.admission(folder)
    shards = _chosen(status, component, rank)
    if status.config.transport == "ipc":
        yield sharing.namespaces(folder)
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
