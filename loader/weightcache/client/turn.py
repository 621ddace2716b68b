"""An engine's calls to `weightcache run`. `await_turn` and `listen` also work without it."""

import fcntl
import json
import logging
import os
import socket
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from weightcache.client.lease import is_replaced
from weightcache.client.options import LOSS_EXIT_STATUS
from weightcache.errors import SettingsError, UnavailableError
from weightcache.protocol import messages as pb
from weightcache.protocol.sockets import SocketDir

log = logging.getLogger("weightcache")

# Set for a standby. A new interpreter inherits this, but not the channel.
STANDBY_VARIABLE = "WEIGHTCACHE_FORKED_AS_STANDBY"
MAX_MESSAGE = 4096
_BACKLOG = 4096  # connections queue here while no engine accepts

Made = TypeVar("Made", bound=socket.socket | None)

_channel: socket.socket | None = None
# The shard that this process last took for each component and rank of each keeper.
_attached: dict[tuple[SocketDir, str, int], pb.ShardKey] = {}


def await_turn(*, early: bool = False) -> None:
    """Return once this is the active engine. Call it when warm, before anything that only one may do.

    No standby is forked until the active engine has called this. Without `weightcache run` it returns at
    once, and in a new interpreter under a standby it raises SettingsError. A standby whose weights have been
    replaced meanwhile exits with status 75, and another is forked.

    With `early`, this engine's successor starts once this one has crashed and can run no more code, while the
    kernel may still be freeing its GPU memory, locks and ports. An engine that has child processes is waited
    for all the same.
    """
    if _is_connected():
        _ask({"early": True} if early else {})


def listen(host: str, port: int) -> socket.socket:
    """A listening TCP socket, which under `weightcache run` outlives this engine. A standby waits here.

    New connections wait through a restart, and those that the dead engine had accepted are lost. So only a
    request, and no `tcpSocket` probe, shows an engine that hangs.
    """
    if not (isinstance(host, str) and len(host) < 256 and isinstance(port, int) and 0 <= port < 1 << 16):
        raise SettingsError(f"cannot listen on {host!r}, port {port!r}; give a host and a port up to 65535")
    if not _is_connected():
        return open_listener(host, port)
    answer, descriptors = _ask({"listen": [host, port]})
    if not descriptors:
        raise SettingsError(answer["error"])
    return _own(descriptors[0])


def kept(name: str, make: Callable[[], Made]) -> socket.socket | Made:
    """The socket on which an earlier engine listened, or else any from `make`, which later engines get."""
    for descriptor in _ask({"keep": name})[1]:
        return _own(descriptor)
    made = make()
    if isinstance(made, socket.socket):
        _ask({"keep": name}, [made.fileno()])
    return made


def note_started() -> None:
    """A server's run counts from now, as its start alone can take longer than a short run."""
    if _channel:
        _ask({"started": True})


def give_up() -> None:
    """When this engine ends, `weightcache run` fails too."""
    if _channel:
        _ask({"give_up": True})


def _own(descriptor: int) -> socket.socket:
    os.set_inheritable(descriptor, False)
    return socket.socket(fileno=descriptor)


def open_listener(host: str, port: int) -> socket.socket:
    """An empty host and `::` both mean every address, also on a machine with no IPv6."""
    name = "" if host == "::" else host
    is_dual = not name and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if is_dual or ":" in name else socket.AF_INET
    try:
        return socket.create_server((name, port), family=family, backlog=_BACKLOG, dualstack_ipv6=is_dual)
    except (OSError, TypeError, ValueError) as error:
        raise SettingsError(f"cannot listen on {host!r}, port {port}: {error}") from None


def connect(channel: socket.socket, standby: bool) -> None:
    """For `weightcache run`, in an engine that it has just forked."""
    global _channel
    _channel = channel
    if standby:
        os.environ[STANDBY_VARIABLE] = "1"


def note_attached(folder: SocketDir, key: pb.ShardKey) -> None:
    _attached[folder, key.component, key.rank] = pb.ShardKey.FromString(key.SerializeToString())


def leave_if_outdated() -> None:
    """A standby may have waited through a reload, and `run` forks another in its place."""
    for (folder, component, _), key in list(_attached.items()):
        if is_replaced(folder, key):
            log.warning("exiting, as %s has been replaced since this standby attached to it", component)
            os._exit(LOSS_EXIT_STATUS)


def _is_connected() -> bool:
    if _channel is None and STANDBY_VARIABLE in os.environ:
        raise SettingsError(
            "this process cannot tell whose turn it is; "
            "call from the script that `weightcache run` started, or from a fork of it"
        )
    return _channel is not None


def _ask(request: dict[str, Any], given: Sequence[int] = ()) -> tuple[dict[str, Any], list[int]]:
    """Each request brings a socket for its answer, so threads and forks can share the channel."""
    assert _channel
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with ours:
        ours.setblocking(True)  # whatever default timeout the engine has set
        try:
            with theirs:
                socket.send_fds(_channel, [json.dumps(request).encode()], [theirs.fileno(), *given])
            answer, descriptors, _, _ = socket.recv_fds(ours, MAX_MESSAGE, 1)
        except ConnectionError:
            answer = b""
        if "early" in request:
            _keep_until_death(ours)
    if not answer:
        raise UnavailableError("`weightcache run` has stopped, so this engine gets no turn")
    if STANDBY_VARIABLE in os.environ:  # only the active engine is answered
        leave_if_outdated()
        os.environ.pop(STANDBY_VARIABLE, None)
    return json.loads(answer), descriptors


def _keep_until_death(witness: socket.socket) -> None:
    """Linux closes a dead process's descriptors from the highest down, so this one goes before the GPU's."""
    with suppress(OSError):
        fcntl.fcntl(witness, fcntl.F_DUPFD_CLOEXEC, max(map(int, os.listdir("/proc/self/fd"))))
