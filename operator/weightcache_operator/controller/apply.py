"""Carries out decisions. Each write names the UID or version that it was decided on."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from http import HTTPStatus

from weightcache_operator.api import names
from weightcache_operator.api.names import Object, ReadOnly
from weightcache_operator.api.status import Status
from weightcache_operator.api.types import WeightCache
from weightcache_operator.controller.authority import Authority
from weightcache_operator.controller.events import Recorder
from weightcache_operator.decisions import actions
from weightcache_operator.decisions.events import decide_events
from weightcache_operator.decisions.views import EnginePod, Pod
from weightcache_operator.kube import MERGE, STRATEGIC_MERGE, ApiError, Kube, path, path_of
from weightcache_operator.pods import daemon, gpus, openshift, seeding, sockets, workloads

log = logging.getLogger(__name__)

_NEEDS_A_PERSON = (
    "CacheMiss",
    "NoCache",
    "NoGPURoute",
    "NoMatchingReplica",
    "NoRoom",
    "NotBound",
    "WrongWiring",
)


class Applier:
    def __init__(self, kube: Kube, authority: Authority, now: str) -> None:
        self._kube = kube
        self._authority = authority
        self._now = now
        self.events = Recorder(kube, now)

    async def apply(self, action: actions.Write) -> None:
        match action:
            case actions.Create(body):
                if body["kind"] == "Pod":
                    await fit_to_namespace(self._kube, body)
                await self._kube.create(body)
                log.info("created %s", path_of(body))
            case actions.Ensure(body):
                await self._ensure(body)
            case actions.EnsureKey(cache):
                await self._ensure(seeding.secret(cache, self._authority.issue(cache.metadata.uid)))
            case actions.Resize(pod, name, memory):
                container = {"name": name, "resources": {"requests": {"memory": memory}}}
                await self._patch(pod.body, {}, "/resize", spec={"containers": [container]})
                self.events.add(pod.body, "Resized", f"asked for {memory} of memory, to hold weights")
            case actions.Delete(body, reason, message, grace):
                await self._delete(body, reason, message, grace)
            case actions.Retag(pod, annotations, labels):
                await self._patch(pod.body, {"annotations": annotations, "labels": labels})
            case actions.Guard(replica, is_guarded):
                await self._guard(replica, is_guarded)
            case actions.Restart():
                await self._restart(action)
            case actions.Remake(engine, message):
                await self._delete(engine.body, "Rewiring", message)
            case actions.Evict(engine, reason, message, grace):
                eviction = {
                    "apiVersion": "policy/v1",
                    "kind": "Eviction",
                    "metadata": {"name": engine.name},
                    "deleteOptions": _deletion(engine.body, grace),
                }
                await self._kube.request("POST", f"{path_of(engine.body)}/eviction", eviction)
                self.events.add(engine.body, reason, f"evicted: {message}")
            case actions.Unprotect(claim):
                await self._patch(claim, {"$deleteFromPrimitiveList/finalizers": [sockets.PROTECTION]})
            case actions.Bind(engine, replica, hostname):
                pinned = engine.body["spec"].get("nodeSelector", {}).get(names.HOSTNAME_LABEL)
                binding = {
                    names.PINNED_ANNOTATION: pinned,
                    names.REPLICA_ANNOTATION: replica.annotation(names.REPLICA_ANNOTATION),
                    names.DAEMON_UID_ANNOTATION: replica.uid,
                    **gpus.naming_annotations(engine.body, replica.gpus),
                }
                await self._lift_gate(engine, binding, nodeSelector={names.HOSTNAME_LABEL: hostname})
                self.events.add(engine.body, "Bound", f"bound to {replica.name} on node {replica.node}")
            case actions.Start(engine, peers):
                own = {names.DAEMON_UID_ANNOTATION: engine.uid, names.PEERS_ANNOTATION: peers}
                await self._lift_gate(engine, own)
            case actions.SetGate(engine, verdict):
                await self._set_gate(engine, verdict)
            case actions.SetStatus(cache, status):
                await self._set_status(cache, status)

    async def _set_status(self, cache: WeightCache, status: Status) -> None:
        if status == cache.status:
            return
        body = {
            "apiVersion": names.API_VERSION,
            "kind": names.KIND,
            **cache.model_copy(update={"status": status}).to_json(),
        }
        await self._kube.request("PUT", f"{path_of(body)}/status", body)
        for event in decide_events(cache.status, status):
            self.events.add(body, event.reason, event.message, warning=event.warning, also_on=event.workload)

    async def _ensure(self, body: ReadOnly) -> None:
        with _ignoring(HTTPStatus.CONFLICT):
            await self._kube.create(body)

    async def _guard(self, replica: Pod, is_guarded: bool) -> None:
        """The label says whether the budget is there, so it comes last."""
        if is_guarded:
            await self._ensure(daemon.budget(replica.body))
        else:
            with _ignoring(HTTPStatus.NOT_FOUND):
                await self._kube.request("DELETE", path_of(daemon.budget(replica.body)))
        await self._patch(replica.body, {"labels": {names.GUARD_LABEL: replica.uid if is_guarded else None}})

    async def _restart(self, action: actions.Restart) -> None:
        """The pods are marked, so that a `rollout undo` is not undone."""
        first = action.engines[0]
        where = path(action.workload.kind, first.body["metadata"]["namespace"], action.workload.name)
        body, mark = await self._kube.request("GET", where), f"{action.spec_hash}-{first.template}"
        if mark not in workloads.restart_marks(body):
            await self._kube.request("PATCH", where, workloads.restart_patch(body, mark), content_type=MERGE)
            self.events.add(body, "Restarted", "restarted, to move its pods to its WeightCache's new spec")
        for engine in action.engines:
            await self._patch(engine.body, {"annotations": {names.MOVING_ANNOTATION: action.spec_hash}})

    async def _delete(self, body: ReadOnly, reason: str, message: str, grace: int | None = None) -> None:
        await self._kube.request("DELETE", path_of(body), _deletion(body, grace))
        self.events.add(body, reason, f"deleted: {message}")

    async def _lift_gate(
        self, engine: EnginePod, annotations: Mapping[str, str | None], **more: Object
    ) -> None:
        spec = {"schedulingGates": [{"name": names.SCHEDULING_GATE, "$patch": "delete"}], **more}
        await self._patch(engine.body, {"annotations": annotations}, spec=spec)
        if changes := engine.annotation(names.CHANGES_ANNOTATION):
            message = f"{engine.name}: {'; '.join(changes.splitlines())}"
            self.events.add(engine.body, "PodChanged", message, also_on=engine.workload)

    async def _set_gate(self, engine: EnginePod, verdict: actions.Verdict) -> None:
        status, reason, message = str(verdict.holds), verdict.reason, verdict.message
        gate = {"type": names.READINESS_GATE, "status": status, "reason": reason, "message": message}
        if engine.condition(names.READINESS_GATE).get("status") != status:
            gate["lastTransitionTime"] = self._now
        await self._patch(engine.body, {}, "/status", status={"conditions": [gate]})
        if engine.condition(names.READINESS_GATE).get("reason") != reason:
            also_on = engine.workload if reason == "NoCache" else None  # there is no status to tell of it
            self.events.add(engine.body, reason, message, warning=reason in _NEEDS_A_PERSON, also_on=also_on)

    async def _patch(self, body: ReadOnly, metadata: Object, subresource: str = "", **parts: Object) -> None:
        patch = {"metadata": {"uid": body["metadata"]["uid"], **metadata}, **parts}
        await self._kube.request("PATCH", path_of(body) + subresource, patch, content_type=STRATEGIC_MERGE)


async def fit_to_namespace(kube: Kube, pod: ReadOnly) -> None:
    namespace = await kube.request("GET", path("Namespace", None, pod["metadata"]["namespace"]))
    openshift.fit_daemon_pod(pod["spec"], namespace)


@contextmanager
def _ignoring(code: int) -> Iterator[None]:
    try:
        yield
    except ApiError as error:
        if error.code != code:
            raise


def _deletion(body: ReadOnly, grace: int | None) -> Object:
    return {"preconditions": {"uid": body["metadata"]["uid"]}, "gracePeriodSeconds": grace}
