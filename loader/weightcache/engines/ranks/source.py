"""Where one rank's models come from."""

from __future__ import annotations

import functools
import multiprocessing
import os
import threading

from weightcache.engines.ranks.attaching import Attaching
from weightcache.engines.ranks.building import Building
from weightcache.protocol.sockets import BUILDER_SOCKET_VARIABLE

_building = functools.cache(Building)


def source_for(rank: int, fallback: bool) -> Attaching | Building:
    _end_with_parent()
    return _building(rank) if BUILDER_SOCKET_VARIABLE in os.environ else Attaching(fallback)


@functools.cache
def _end_with_parent() -> None:
    """A rank whose server has been killed would otherwise live on, with all the GPU's memory."""

    def watch(parent: multiprocessing.process.BaseProcess) -> None:
        parent.join()
        os._exit(1)

    if parent := multiprocessing.parent_process():
        threading.Thread(target=watch, args=[parent], name="weightcache-parent", daemon=True).start()
