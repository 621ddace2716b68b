"""Show what a keeper holds. Exits 0 only when it is ready."""

import argparse
import contextlib
import json
import time
from typing import Any

from weightcache import rpc
from weightcache.errors import UnavailableError
from weightcache.protocol import messages as pb
from weightcache.protocol.services import GET_STATUS
from weightcache.protocol.sockets import SocketDir
from weightcache.protocol.status import Stage, format_bytes
from weightcache_daemon.cli.arguments import add_socket_dir, seconds
from weightcache_daemon.cli.commands import shard_name
from weightcache_daemon.cli.progress import ProgressBar

NAME = "status"
EXAMPLE = "weightcache status --socket-dir /tmp/weightcache --wait 600"
_POLL_SECONDS = 0.05


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_socket_dir(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument(
        "--wait", type=seconds, default=0.0, metavar="SECONDS", help="wait this long for it to become ready"
    )


def run(arguments: argparse.Namespace) -> int:
    try:
        status = _await_status(SocketDir.locate(arguments.socket_dir), arguments.wait)
    except UnavailableError as error:
        if arguments.json:
            print(json.dumps({"ready": False, "error": str(error)}, indent=2))
        raise
    print(json.dumps(_as_json(status), indent=2) if arguments.json else _as_text(status))
    return 0 if status.ready else 1


def _await_status(folder: SocketDir, wait: float) -> pb.Status:
    deadline = time.monotonic() + wait
    answered = False
    with contextlib.closing(ProgressBar()) as bar:
        while True:
            try:
                status = rpc.call(folder, GET_STATUS, pb.StatusRequest())
            except UnavailableError:
                # A keeper that has not come yet is worth waiting for; one that has gone is not.
                if answered or time.monotonic() >= deadline:
                    raise
            else:
                answered = True
                bar.update(status)
                if status.ready or status.stage == Stage.FAILED or time.monotonic() >= deadline:
                    return status
            time.sleep(_POLL_SECONDS)


def _as_json(status: pb.Status) -> dict[str, Any]:
    """Written out, because protobuf's own JSON drops zeros and quotes large numbers."""
    config = status.config
    return {
        "ready": status.ready,
        "stage": status.stage,
        "model": config.model,
        "revision": config.revision,
        "engine": config.engine,
        "transport": config.transport,
        "gpus": list(config.gpus),
        "resident_bytes": sum(shard.resident_bytes for shard in status.shards),
        "leases": status.leases,
        "progress": {"done_bytes": status.progress.done_bytes, "total_bytes": status.progress.total_bytes},
        "stage_seconds": {each.stage: each.seconds for each in status.stage_times},
        "shards": [
            {
                "component": shard.key.component,
                "rank": shard.key.rank,
                "generation": shard.key.generation,
                "model": shard.model,
                "digest": shard.digest,
                "device": shard.device,
                "leases": shard.leases,
                "retired": shard.retired,
                "resident_bytes": shard.resident_bytes,
                "tensors": shard.tensors,
                "segments": shard.segments,
            }
            for shard in status.shards
        ],
        "conditions": [
            {"type": each.type, "status": each.status, "reason": each.reason, "message": each.message}
            for each in status.conditions
        ],
    }


def _shard_line(shard: pb.ShardStatus) -> str:
    return (
        f"{shard_name(shard.key)}: {format_bytes(shard.resident_bytes)} in {shard.tensors} tensors, "
        f"digest {shard.digest[:12]}{', retired' if shard.retired else ''}"
    )


def _as_text(status: pb.Status) -> str:
    config, progress = status.config, status.progress
    filled = f" ({format_bytes(progress.done_bytes)} of {format_bytes(progress.total_bytes)})"
    rows = {
        "Stage": status.stage + (filled if status.stage == Stage.FILLING else ""),
        "Model": config.model,
        "Revision": config.revision,
        "Engine": config.engine,
        "Transport": config.transport,
        "GPUs": ", ".join(config.gpus),
        "Weights": f"\n{'':<11}".join(map(_shard_line, status.shards)),
        "Leases": str(status.leases),
        "Times": ", ".join(f"{each.stage} {each.seconds:.2f} s" for each in status.stage_times),
    }
    lines = [f"{label + ':':<11}{value}" for label, value in rows.items() if value]
    lines.append("Conditions:")
    lines += [
        f"  {each.type:<19}{each.status!s:<7}{each.reason}: {each.message}" for each in status.conditions
    ]
    return "\n".join(lines)
