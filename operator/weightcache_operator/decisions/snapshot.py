"""All that one reconcile knows about one cache."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Any, NamedTuple

from weightcache.protocol import messages as pb
from weightcache_operator.api import names
from weightcache_operator.api.names import Object
from weightcache_operator.api.types import WeightCache
from weightcache_operator.specs.daemon import spec_hash
from weightcache_operator.specs.ownership import controller_uid


class CacheKey(NamedTuple):
    namespace: str
    name: str


@dataclass(frozen=True)
class Pod:
    body: Object

    @property
    def name(self) -> str:
        return str(self.body["metadata"]["name"])

    @property
    def uid(self) -> str:
        return str(self.body["metadata"]["uid"])

    @property
    def node(self) -> str | None:
        return self.body["spec"].get("nodeName") or None

    @property
    def status(self) -> Mapping[str, Any]:
        return self.body.get("status") or {}

    @property
    def terminating(self) -> bool:
        return "deletionTimestamp" in self.body["metadata"]

    @property
    def finished(self) -> bool:
        return self.status.get("phase") in ("Succeeded", "Failed")

    @property
    def live(self) -> bool:
        return not (self.terminating or self.finished)

    def age(self, now: datetime) -> timedelta:
        return now - datetime.fromisoformat(self.body["metadata"]["creationTimestamp"])

    def annotation(self, name: str) -> str | None:
        return self.body["metadata"].get("annotations", {}).get(name) or None

    def condition(self, kind: str) -> Mapping[str, Any]:
        return next((each for each in self.status.get("conditions", []) if each["type"] == kind), {})


@dataclass(frozen=True)
class EnginePod(Pod):
    @property
    def gated(self) -> bool:
        return {"name": names.SCHEDULING_GATE} in self.body["spec"].get("schedulingGates", [])

    @property
    def daemon_uid(self) -> str | None:
        """The daemon pod that it is bound to. A gated pod may be a copy that carries old annotations."""
        return None if self.gated else self.annotation(names.DAEMON_UID_ANNOTATION)


@dataclass(frozen=True)
class Replica(Pod):
    # None while its keeper does not answer.
    keeper: pb.Status | None = None
    node_labels: Mapping[str, str] = field(default_factory=dict)

    @property
    def index(self) -> int:
        return int(self.annotation(names.REPLICA_ANNOTATION) or 0)

    @property
    def gpus(self) -> list[str]:
        return self.keeper.config.gpus[:] if self.keeper else []

    @property
    def ready(self) -> bool:
        return self.live and self.keeper is not None and self.keeper.ready


@dataclass(frozen=True)
class Snapshot:
    key: CacheKey
    taken: datetime
    # None once it is deleted or being deleted.
    cache: WeightCache | None
    replicas: tuple[Replica, ...] = ()
    engines: tuple[EnginePod, ...] = ()
    claim: Object | None = None
    volumes: tuple[Object, ...] = ()

    @property
    def claim_is_stale(self) -> bool:
        """No new pod can use it, and no new claim can be made until every pod that uses it has gone."""
        if self.claim is None or self.cache is None:
            return False
        return (
            controller_uid(self.claim) != self.cache.metadata.uid
            or "deletionTimestamp" in self.claim["metadata"]
        )

    @property
    def own_replicas(self) -> list[Replica]:
        """Not those of an earlier cache with the same name, which may still be terminating."""
        owner = self.cache and self.cache.metadata.uid
        return [each for each in self.replicas if owner and controller_uid(each.body) == owner]

    @property
    def current_replicas(self) -> list[Replica]:
        """Those that run the spec as it is now, and that a new engine could reach."""
        if self.cache is None or self.claim_is_stale:
            return []
        wanted, count = spec_hash(self.cache.spec), self.cache.spec.replicas
        return [
            each
            for each in self.own_replicas
            if each.live and each.index < count and each.annotation(names.SPEC_HASH_ANNOTATION) == wanted
        ]

    def engines_of(self, replica: Replica) -> list[EnginePod]:
        return [engine for engine in self.engines if engine.live and engine.daemon_uid == replica.uid]
