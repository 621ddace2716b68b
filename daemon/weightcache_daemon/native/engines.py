"""The engines that have a daemon of their own."""

from weightcache.protocol import messages as pb
from weightcache.protocol.sockets import SocketDir
from weightcache_daemon.native.base import Engine
from weightcache_daemon.native.sglang import Sglang

ENGINES: dict[str, type[Engine]] = {"sglang": Sglang}


def engine_for(launch: pb.Launch, folder: SocketDir) -> Engine:
    return ENGINES[launch.engine](launch, folder.native(launch.digest))
