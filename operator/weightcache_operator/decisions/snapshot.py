"""All that one reconcile knows about one cache."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from typing import NamedTuple

from weightcache_operator.api import names
from weightcache_operator.api.asked import Asked
from weightcache_operator.api.names import Object
from weightcache_operator.api.spec import Access, Spec
from weightcache_operator.api.status import ReplicaStatus
from weightcache_operator.api.types import WeightCache
from weightcache_operator.decisions.views import EnginePod, Pod, Replica
from weightcache_operator.pods.daemon import leader_mark
from weightcache_operator.pods.gpus import BY_UUID, Handover
from weightcache_operator.pods.ownership import controller_uid, is_going
from weightcache_operator.pods.wiring import Wiring, current_hashes


class CacheKey(NamedTuple):
    namespace: str
    name: str


def _sees_host(replica: Replica) -> bool:
    return bool(replica.body["spec"].get("hostPID")) and not replica.has_own_keeper


@dataclass(frozen=True)
class Snapshot:
    key: CacheKey
    taken: datetime
    # None once it is deleted or being deleted.
    cache: WeightCache | None
    # Daemon pods, and engine pods with a keeper of their own, which are among `engines` too.
    replicas: tuple[Replica, ...] = ()
    engines: tuple[EnginePod, ...] = ()
    socket_claim: Object | None = None
    volumes: tuple[Object, ...] = ()
    access: Access | None = None
    handover: Handover = BY_UUID
    # Why two pods cannot share a GPU, if `Auto` found that.
    route_obstacle: str | None = None
    gpu_claims: Mapping[str, Object] = field(default_factory=dict)
    # The replicas' nodes, while an engine waits for one or one is going.
    nodes: Mapping[str, Object] = field(default_factory=dict)
    # The workload that the cache follows or is to follow, while that has no engine or a replica has none.
    target: Object | None = None
    scout: Pod | None = None
    # The namespace's NetworkPolicies, if we make any and an engine spans nodes.
    policies: list[Object] | None = None

    def wiring(self, spec: Spec) -> Wiring:
        """A target's pods with a claim take DRA, though its earlier ones may be on another route."""
        if spec.gpu_access == Access.DRA and not spec.in_engine_pod:
            return Wiring.of(spec, Access.DRA)
        return Wiring.of(spec, self.access, self.handover)

    def asked_by(self, engine: EnginePod) -> Asked | None:
        return engine.asked if self.cache and self.cache.spec.target_ref else None

    def spec_for(self, engine: EnginePod) -> Spec | None:
        """What a new replica for this pod would run. None if it was admitted without what that needs."""
        if self.cache is None or not self.cache.spec.target_ref:
            return self.cache.spec if self.cache else None
        spec = self.cache.completed_by(engine.asked).spec
        return spec if engine.asked and spec.model and spec.engine.image else None

    def asked_for(self, replica: Replica) -> Asked | None:
        """What it was made to be, while a pod of the target still asks for just that."""
        digest = replica.annotation(names.ASKED_ANNOTATION)
        return next((each.asked for each in self.engines if each.asked and each.asked.digest == digest), None)

    def last_said(self, replica: Replica) -> ReplicaStatus:
        said = self.cache.status.replica_statuses if self.cache else []
        return next((each for each in said if each.pod == replica.name), ReplicaStatus(pod=replica.name))

    @cached_property
    def spec_hashes(self) -> set[str]:
        return current_hashes(self.cache.spec) if self.cache else set()

    def has_current_spec(self, replica: Replica) -> bool:
        wanted = self._completed_hashes.get(replica.uid, self.spec_hashes)
        return replica.annotation(names.SPEC_HASH_ANNOTATION) in wanted

    @cached_property
    def _completed_hashes(self) -> dict[str, set[str]]:
        """A keeper in a target's pod runs the spec as that pod completes it."""
        own = (each for each in self.engines if each.has_own_keeper and self.asked_by(each))
        return {each.uid: current_hashes(spec) for each in own if (spec := self.spec_for(each))}

    def is_current(self, replica: Replica) -> bool:
        return any(each is replica for each in self.current_replicas)

    @cached_property
    def live_replicas(self) -> list[Replica]:
        return [each for each in self.own_replicas if each.live]

    def followers(self, leader: Replica) -> list[Replica]:
        mark = leader_mark(leader.body)
        found = (each for each in self.replicas if each.annotation(names.LEADER_ANNOTATION) == mark)
        return sorted(found, key=lambda each: each.node_rank)

    def pods_of(self, *replicas: Replica) -> list[Replica]:
        """Each with its followers."""
        return [pod for leader in replicas for pod in (leader, *self.followers(leader))]

    @property
    def claim_is_stale(self) -> bool:
        """No new pod can use it, and no new claim can be made until every pod that uses it has gone."""
        if self.socket_claim is None or self.cache is None or self.cache.spec.in_engine_pod:
            return False
        return controller_uid(self.socket_claim) != self.cache.metadata.uid or is_going(self.socket_claim)

    @cached_property
    def own_replicas(self) -> list[Replica]:
        """Not those of an earlier cache with the same name, nor those given up with their node."""
        if self.cache is None:
            return []
        present = [each for each in self.replicas if not (self.is_lost(each) or each.node_rank)]
        if self.cache.spec.in_engine_pod:
            return [each for each in present if each.has_own_keeper and not each.finished]
        return [each for each in present if controller_uid(each.body) == self.cache.metadata.uid]

    @cached_property
    def current_replicas(self) -> list[Replica]:
        """Those that run the spec as it is now, and that a new engine could reach."""
        if self.cache is None or self.claim_is_stale:
            return []
        needs_host = self.wiring(self.cache.spec).host_namespaces
        deleted_claims = {name for name, claim in self.gpu_claims.items() if is_going(claim)}
        return [
            each
            for each in self.live_replicas
            if self.has_current_spec(each)
            and (_sees_host(each) or not needs_host)
            and not self._must_give_way(self.cache, each)
            and each.gpu_claim not in deleted_claims
        ]

    def _must_give_way(self, cache: WeightCache, replica: Replica) -> bool:
        """No new vLLM or SGLang can attach to a daemon pod from 0.1.0, which lacks the engine's annotation.

        It counts as current while it has engines and no new one waits, so that an upgrade evicts none.
        """
        if not cache.spec.dialect or replica.annotation(names.ENGINE_ANNOTATION):
            return False
        wanted = str(self.wiring(cache.spec))
        return not self.engines_of(replica) or any(
            each.waiting and each.annotation(names.WIRING_ANNOTATION) == wanted for each in self.engines
        )

    @cached_property
    def outdated_replicas(self) -> list[Replica]:
        return [each for each in self.live_replicas if not self.is_current(each)]

    def node_of(self, replica: Replica) -> Object | None:
        return self.nodes.get(replica.node or "")

    def has_started(self, replica: Replica) -> bool:
        """An engine may start before its replica is ready, so that its imports overlap the load."""
        return replica.node in self.nodes and replica.knows_its_gpus

    def is_lost(self, replica: Replica) -> bool:
        """Deleted, with no kubelet to confirm it, so it may be terminating for ever."""
        conditions = (self.node_of(replica) or {}).get("status", {}).get("conditions", ())
        silent = any(each["type"] == "Ready" and each["status"] == "Unknown" for each in conditions)
        return replica.terminating and silent

    def occupants(self, replica: Replica) -> list[EnginePod]:
        """Terminating ones too, which still have their memory."""
        return self._occupants.get(replica.uid, [])

    def engines_of(self, replica: Replica) -> list[EnginePod]:
        return [engine for engine in self.occupants(replica) if engine.live]

    @cached_property
    def _occupants(self) -> dict[str | None, list[EnginePod]]:
        found: dict[str | None, list[EnginePod]] = {}
        for engine in self.engines:
            if not engine.finished:
                found.setdefault(engine.daemon_uid, []).append(engine)
        return found
