"""Show what a keeper holds. Exits 0 only when it is ready."""

import argparse
import contextlib
import json
import sys
import time

from weightcache.client import rpc
from weightcache.errors import UnavailableError, WeightCacheError
from weightcache.protocol import messages as pb
from weightcache.protocol.services import GET_STATUS
from weightcache.protocol.sockets import SocketDir
from weightcache.protocol.status import (
    COUNTED_STAGES,
    Result,
    Stage,
    Tier,
    describe_tallies,
    format_bytes,
    restarts_in,
    shard_name,
    stage_seconds,
)
from weightcache_daemon.cli.arguments import add_socket_dir, seconds
from weightcache_daemon.cli.progress import ProgressBar
from weightcache_daemon.cli.status_json import as_json

NAME = "status"
EXAMPLE = "weightcache status --socket-dir /tmp/weightcache --wait 600"
_POLL_SECONDS = 0.05


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_socket_dir(parser)
    parser.add_argument(
        "--json",
        action="store_true",
        help="print one JSON object, with ready, stage, conditions, shards and more, or only ready and error "
        "if no keeper answers; later releases only add keys",
    )
    parser.add_argument(
        "--wait", type=seconds, default=0.0, metavar="SECONDS", help="wait this long for it to become ready"
    )


def run(arguments: argparse.Namespace) -> int:
    try:
        status = _await_status(SocketDir.locate(arguments.socket_dir), arguments.wait)
    except WeightCacheError as error:
        if arguments.json:
            print(json.dumps({"ready": False, "error": str(error)}, indent=2))
        raise
    print(json.dumps(as_json(status), indent=2) if arguments.json else _as_text(status))
    return 0 if status.ready else 1


def _await_status(folder: SocketDir, wait: float) -> pb.Status:
    deadline = time.monotonic() + wait
    answered, is_quiet = False, not sys.stderr.isatty()
    with contextlib.closing(ProgressBar()) as bar:
        while True:
            try:
                status = rpc.call(folder, GET_STATUS, pb.StatusRequest())
            except UnavailableError:
                # A keeper that has not come yet is worth waiting for; one that has gone is not.
                if answered or time.monotonic() >= deadline:
                    raise
                if not is_quiet:
                    print(f"Waiting for a keeper to start at {folder.path}", file=sys.stderr)
                    is_quiet = True
            else:
                answered = True
                bar.update(status)
                if status.ready or status.stage == Stage.FAILED or time.monotonic() >= deadline:
                    return status
            time.sleep(_POLL_SECONDS)


def _shard_line(shard: pb.ShardStatus, has_gpus: bool) -> str:
    return (
        f"{shard_name(shard.key)}: {format_bytes(shard.resident_bytes)} in {shard.tensors} tensors, "
        f"digest {shard.digest[:12]}{', retired' * shard.retired}{', parked' * shard.parked}"
        f"{', on the host' * (has_gpus and shard.tier == Tier.HOST)}"
    )


def _as_text(status: pb.Status) -> str:
    config, progress = status.config, status.progress
    filled = f" ({format_bytes(progress.done_bytes)} of {format_bytes(progress.total_bytes)})"
    rows = {
        "Stage": status.stage + (filled if status.stage in COUNTED_STAGES and progress.total_bytes else ""),
        "Model": config.model,
        "Revision": config.revision,
        "Engine": config.engine,
        "Transport": config.transport,
        "GPUs": ", ".join(config.gpus),
        "Weights": f"\n{'':<11}".join(_shard_line(each, bool(config.gpus)) for each in status.shards),
        "Placement": status.placement.reason and f"{status.placement.reason}: {status.placement.message}",
        "Leases": str(status.leases),
        "Attaches": describe_tallies(each for each in status.tallies if each.result != Result.RESTART),
        "Restarts": ", ".join(f"{count} {cause}" for cause, count in restarts_in(status).items()),
        "Times": ", ".join(f"{stage} {took:.2f} s" for stage, took in stage_seconds(status).items()),
        "Version": status.version,
    }
    lines = [f"{label + ':':<11}{value}" for label, value in rows.items() if value]
    lines.append("Conditions:")
    lines += [
        f"  {each.type:<19}{each.status!s:<7}{each.reason}: {each.message}" for each in status.conditions
    ]
    return "\n".join(lines)
