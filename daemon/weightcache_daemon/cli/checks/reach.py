"""Whether a keeper answers, is ready, and lets this user in."""

import os
import socket
from contextlib import suppress

from weightcache.client import rpc
from weightcache.client.lease import Lease
from weightcache.errors import CacheMissError, SettingsError, UnavailableError
from weightcache.protocol import messages as pb
from weightcache.protocol.services import GET_STATUS
from weightcache.protocol.sockets import SOCKET_DIR_VARIABLE, SocketDir
from weightcache.protocol.status import (
    ConditionType,
    Result,
    Stage,
    condition,
    describe_tallies,
    format_bytes,
    served_bytes,
)
from weightcache_daemon.cli.checks.findings import Check, FaultError, Finding, Grade, here, keeper_command

_DESCRIBE = "`kubectl describe weightcache` says why, and the daemon pod's log has more"


def locate(given: str | None) -> SocketDir:
    if given or os.environ.get(SOCKET_DIR_VARIABLE):
        try:
            return SocketDir.locate(given)
        except SettingsError as error:
            detail, _, remedy = str(error).rpartition("; ")
            raise FaultError(Check.SOCKET, detail, remedy) from None
    remedy = here(
        machine=f"pass --socket-dir, or set {SOCKET_DIR_VARIABLE}, as for `weightcache serve`",
        pod="put the label weightcache.io/cache on the pod template; a pod is wired only as it is created",
    )
    raise FaultError(Check.SOCKET, "no socket folder is set", remedy)


def ask(folder: SocketDir) -> pb.Status:
    """Connects by itself first, as gRPC's errors do not tell the causes apart."""
    try:
        with socket.socket(socket.AF_UNIX) as connection, folder.addressable() as short:
            connection.setblocking(False)
            connection.connect(os.fspath(short.grpc))
        return rpc.call(folder, GET_STATUS, pb.StatusRequest())
    except PermissionError:
        raise _shut_out(folder) from None
    except (FileNotFoundError, NotADirectoryError):
        if folder.path.is_socket():
            raise FaultError(Check.SOCKET, f"{folder.path} is a socket", "give its folder") from None
        missing = (
            f"{folder.path} has no socket" if folder.path.is_dir() else f"there is no folder {folder.path}"
        )
        remedy = here(
            machine="start `weightcache serve` with this socket folder, and mount it in both containers if "
            "there are two; a keeper that has exited gave the reason in its last line",
            pod=f"the keeper has not started, or has failed: {_DESCRIBE}",
        )
        raise FaultError(Check.SOCKET, missing, remedy) from None
    except ConnectionRefusedError:
        remedy = here(machine="start `weightcache serve` again", pod=_DESCRIBE)
        detail = f"nothing listens at {folder.grpc}: its keeper was killed"
        raise FaultError(Check.SOCKET, detail, remedy) from None
    except (OSError, UnavailableError):
        remedy = here(machine="restart `weightcache serve`", pod="delete the daemon pod")
        raise FaultError(Check.SOCKET, f"the keeper at {folder.grpc} does not answer", remedy) from None


def readiness(status: pb.Status) -> Finding:
    if status.ready:
        config, size = status.config, format_bytes(served_bytes(status))
        return Finding(Check.KEEPER, Grade.OK, f"ready with {config.model}, {size} by {config.transport}")
    why = condition(status, ConditionType.READY)
    if why.reason.endswith("OutOfMemory"):
        remedy = here(
            machine="stop what else uses the memory, or serve less of it with --dtype, --tensor-parallel or "
            "--tier; `weightcache plan` gives the sizes",
            pod="raise the WeightCache's gpus or its podTemplate's memory limit, or use a smaller dtype; "
            "`weightcache plan` gives the sizes",
        )
        raise FaultError(Check.MEMORY, f"the keeper has too little: {why.message}", remedy)
    if why.reason == status.stage and status.stage not in (Stage.RELEASED, Stage.DRAINING):
        raise FaultError(
            Check.KEEPER,
            f"it is still in stage {status.stage}",
            f"wait with {keeper_command('status --wait 600')}",
        )
    remedy = here(machine="the keeper's log has more", pod="the daemon pod's log has more")
    if status.stage == Stage.STALE:
        remedy = f"once that is mended, run {keeper_command('reload')}; {remedy}"
    raise FaultError(Check.KEEPER, f"it is not ready: {why.reason}: {why.message}", remedy)


def misses(status: pb.Status) -> Finding | None:
    """The doctor takes whatever is cached, so only these counts show an engine that wants another model."""
    if not (missed := [each for each in status.tallies if each.result in (Result.MISS, Result.FALLBACK)]):
        return None
    log = here(machine="the engine's log", pod="`kubectl logs`, with --previous after a crash,")
    remedy = (
        f"{log} says what differs; have the engine ask for {status.config.model} with the keeper's "
        "settings, or change the keeper's"
    )
    return Finding(
        Check.MISSES, Grade.WARNING, f"since the keeper started: {describe_tallies(missed)}", remedy
    )


def admission(folder: SocketDir) -> Finding:
    """Asks for no component. The keeper checks the version and the user first, and wakes nothing."""
    try:
        with suppress(CacheMissError):
            Lease(folder, pb.Acquire(), 0).close()
    except UnavailableError as error:
        if error.reason == "Forbidden":
            raise _shut_out(folder) from None
        raise
    return Finding(Check.USER, Grade.OK, f"uid {os.geteuid()} may attach")


def _shut_out(folder: SocketDir) -> FaultError:
    uid = os.geteuid()
    try:
        owner = folder.grpc.stat().st_uid
    except OSError:
        detail = f"uid {uid} may not look into {folder.path}"
        return FaultError(Check.USER, detail, "give it search permission on that folder and those above it")
    remedy = f"run the engine as uid {owner}, or start `weightcache serve` with --allow-uid {uid}"
    return FaultError(Check.USER, f"the keeper runs as uid {owner}, and does not let uid {uid} in", remedy)
