"""One reconcile: gather a snapshot, decide, apply."""

from weightcache_operator.api.types import timestamp
from weightcache_operator.controller.apply import Applier
from weightcache_operator.controller.gather import gather
from weightcache_operator.controller.keepers import Keepers
from weightcache_operator.controller.queue import Queue, RetryError
from weightcache_operator.decisions.actions import Create
from weightcache_operator.decisions.engines import decide_engines
from weightcache_operator.decisions.replicas import Installation, decide_replicas
from weightcache_operator.decisions.snapshot import CacheKey
from weightcache_operator.decisions.status import decide_status
from weightcache_operator.kube import ApiError, Kube


class Controller:
    def __init__(self, kube: Kube, installation: Installation) -> None:
        self.queue = Queue(self._reconcile)
        self._kube = kube
        self._installation = installation
        self._keepers = Keepers(on_change=self.queue.add)

    async def close(self) -> None:
        await self._keepers.close()
        await self.queue.close()

    async def _reconcile(self, key: CacheKey) -> bool:
        snapshot = await gather(self._kube, self._keepers, key)
        applier = Applier(self._kube, timestamp(snapshot.taken))
        errors: list[ApiError] = []
        refusal = None
        # One action that fails, such as an eviction that a budget blocks, must not hold up the others.
        for action in [*decide_replicas(snapshot, self._installation), *decide_engines(snapshot)]:
            try:
                await applier.apply(action)
            except ApiError as error:
                errors.append(error)
                if isinstance(action, Create):
                    refusal = refusal or str(error)
        if snapshot.cache:
            try:
                await applier.write_status(snapshot.cache, decide_status(snapshot, snapshot.cache, refusal))
            except ApiError as error:
                errors.append(error)
        if errors:
            raise RetryError("; ".join(map(str, errors)))
        return bool(snapshot.cache or snapshot.replicas or snapshot.engines or snapshot.volumes)
