"""One reconcile: gather a snapshot, decide, apply."""

import asyncio
import logging
from datetime import UTC, datetime
from http import HTTPStatus

from weightcache_operator import metrics
from weightcache_operator.api.names import Object
from weightcache_operator.api.records import timestamp
from weightcache_operator.controller.apply import Applier
from weightcache_operator.controller.authority import Authority
from weightcache_operator.controller.gather import gather, list_volumes
from weightcache_operator.controller.keepers import Keepers
from weightcache_operator.controller.leader import Leader
from weightcache_operator.controller.passes import RACE_SECONDS, Pass
from weightcache_operator.controller.queue import Queue
from weightcache_operator.decisions.auto import decide_auto
from weightcache_operator.decisions.engines import decide_engines
from weightcache_operator.decisions.policies import decide_policies
from weightcache_operator.decisions.replicas import decide_replicas
from weightcache_operator.decisions.snapshot import CacheKey
from weightcache_operator.decisions.storage import decide_storage, unbound_volumes
from weightcache_operator.installation import Installation
from weightcache_operator.kube import ApiError, Kube
from weightcache_operator.pods.ownership import reference_to

log = logging.getLogger(__name__)

_FORBIDDEN_SECONDS = 60.0  # an API server that is starting forbids too


class Controller:
    def __init__(
        self, kube: Kube, authority: Authority, installation: Installation, lease: str, identity: str
    ) -> None:
        self.leader = Leader(kube, lease, identity, on_deposed=self._stand_by)
        self.queue = Queue(self._reconcile, permit=self.leader.wait)
        self._kube = kube
        self._authority = authority
        self._installation = installation
        self._keepers = Keepers(authority, on_change=self.queue.add)
        self._release: Object | None = None

    async def close(self) -> None:
        await self.queue.close()
        await asyncio.gather(*self._keepers.drop_all(), return_exceptions=True)
        await self.leader.resign()
        await self._kube.close()

    def _stand_by(self) -> None:
        """A hold that nobody updates would keep a daemon pod from ending."""
        self._keepers.drop_all()
        metrics.CACHES.seen.clear()
        self.queue.add_all()

    async def _reconcile(self, key: CacheKey) -> float | None:
        try:
            snapshot = await gather(self._kube, self._keepers, self._installation, key)
        except ApiError as error:
            if error.code == HTTPStatus.FORBIDDEN and self._installation.namespaces:
                log.warning("%s/%s: %s", *key, error)
                return await self._clear_up_after_namespace(key)
            raise
        actions = [
            *decide_auto(snapshot),
            *decide_storage(snapshot, self._installation.node_root, await self._release_reference()),
            *decide_replicas(snapshot, self._installation),
            *decide_policies(snapshot),  # before a pod is bound, and can listen
            *decide_engines(snapshot, self._installation),
        ]
        again = await Pass(self._kube, self._authority, self.leader, snapshot).carry_out(actions)
        parts = (snapshot.replicas, snapshot.engines, snapshot.volumes, snapshot.socket_claim)
        return again if snapshot.cache or any(parts) else None

    async def _clear_up_after_namespace(self, key: CacheKey) -> float:
        """Our rights in a watched namespace are deleted with it, and its volumes are not."""
        volumes = await list_volumes(self._kube, key)
        applier = Applier(self._kube, self._authority, timestamp(datetime.now(UTC)))
        for action in unbound_volumes(volumes):
            await applier.apply(action)
        if not volumes:
            await self._keepers.follow(key, {}, set())
            metrics.CACHES.seen.pop(key, None)
        return RACE_SECONDS if volumes else _FORBIDDEN_SECONDS

    async def _release_reference(self) -> Object | None:
        name = self._installation.volume_owner
        if name and not self._release and (role := await self._kube.get("ClusterRole", None, name)):
            self._release = reference_to(role)
        return self._release
