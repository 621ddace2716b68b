"""The processes in which steps are timed."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

from tests.bench import fills, probes
from weightcache_daemon.builder.orders import tunables

SPAWN = multiprocessing.get_context("spawn")
FORK = multiprocessing.get_context("forkserver")
FORK.set_forkserver_preload([fills.__name__])


def in_a_fork(function, *arguments):
    with ProcessPoolExecutor(1, FORK) as pool:
        return pool.submit(function, *arguments).result()


class BuilderForks:
    """Forks of a process that has started with a builder's settings for glibc."""

    def __init__(self):
        self._pool = ProcessPoolExecutor(1, SPAWN)
        with mock.patch.dict(os.environ, tunables()):
            self._pool.submit(fills.forked, os.getpid)

    def run(self, function, *arguments):
        return self._pool.submit(fills.forked, function, *arguments).result()


class NewProcesses:
    """Each runs one function. All start ahead and then sleep, as their imports take most of the time."""

    def __init__(self, count):
        self._pools = [ProcessPoolExecutor(1, SPAWN, probes.import_ahead) for _ in range(count)]
        for started in [pool.submit(os.getpid) for pool in self._pools]:
            started.result()

    def run(self, function, *arguments):
        pool = self._pools.pop()
        try:
            return pool.submit(function, *arguments).result()
        finally:
            pool.shutdown()
