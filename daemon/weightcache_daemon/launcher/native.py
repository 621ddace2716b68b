"""Makes an engine a client of its own weight daemon, once that is ready."""

import asyncio
import logging
import math
import os
import shlex
from collections.abc import Sequence

from weightcache import caches
from weightcache.errors import CacheMissError, UnavailableError
from weightcache.lease import tally
from weightcache.protocol import messages as pb
from weightcache.protocol.sockets import SocketDir
from weightcache.protocol.status import Result
from weightcache_daemon.launcher.command import Command
from weightcache_daemon.launcher.link import Link
from weightcache_daemon.launcher.watch import Watch
from weightcache_daemon.native import workers
from weightcache_daemon.native.engines import engine_for

log = logging.getLogger(__name__)

_VISIBLE = "CUDA_VISIBLE_DEVICES"


def prepare(
    command: Command, watch: Watch, folder: SocketDir, timeout: float | None, fallback: bool
) -> list[str]:
    """The engine's command. Changes this process's environment, which the engine inherits."""
    link = Link(folder)
    try:
        launch = link.await_launch(command.options.dialect.name, math.inf if timeout is None else timeout)
        engine = engine_for(launch, folder)
        gpus, narrowed = _daemons_first(launch.gpus, asyncio.run(workers.visible_gpus()))
        words = command.attaching(engine, gpus, fallback)
    except (CacheMissError, UnavailableError) as error:
        link.close()
        if isinstance(error, CacheMissError):
            tally(folder, Result.MISS, error.reason)
        if not fallback:
            raise
        log.warning("weightcache: loading from disk, since %s", error)
        tally(folder, Result.FALLBACK, error.reason)
        return command.words
    preparation = pb.Preparation(cache_dir=launch.cache_dir)
    caches.follow(preparation)
    os.environ.update(engine.environment(caches.locate(preparation)) | narrowed)
    log.info("weightcache: attaching with %s", shlex.join(engine.client_flags(fallback)))
    watch.follow(link.news(launch.key), lambda: tally(folder, Result.HIT, ""), fallback)
    return words


def _daemons_first(wanted: Sequence[str], visible: list[str]) -> tuple[Sequence[str], dict[str, str]]:
    """What the engine will see, and the environment for that. A privileged container sees every GPU."""
    if visible[: len(wanted)] == list(wanted) or not set(wanted) <= set(visible):
        return visible, {}
    given = os.environ.get(_VISIBLE)
    names = given.split(",") if given else list(map(str, range(len(visible))))
    return wanted, {_VISIBLE: ",".join(names[visible.index(gpu)] for gpu in wanted)}
