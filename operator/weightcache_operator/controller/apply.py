"""Carries out decisions. Each write names the UID or version that it was decided on."""

import logging
import secrets
from http import HTTPStatus

from weightcache_operator.api import names
from weightcache_operator.api.names import Object
from weightcache_operator.api.types import Status, WeightCache
from weightcache_operator.decisions.actions import (
    Action,
    Bind,
    Create,
    Delete,
    EnsureToken,
    Evict,
    SetGate,
    SetPeers,
)
from weightcache_operator.decisions.events import decide_events
from weightcache_operator.kube import ApiError, Kube, path, path_of
from weightcache_operator.specs import seeding

log = logging.getLogger(__name__)


class Applier:
    def __init__(self, kube: Kube, now: str) -> None:
        self._kube = kube
        self._now = now

    async def apply(self, action: Action) -> None:
        match action:
            case Create(body):
                await self._kube.create(body)
                log.info("created %s", path_of(body))
            case EnsureToken(cache):
                await self._ensure_token(cache)
            case SetPeers(replica, peers):
                patch = {"metadata": {"uid": replica.uid, "annotations": {names.PEERS_ANNOTATION: peers}}}
                await self._patch(path_of(replica.body), patch)
            case Delete(body, reason, message):
                await self._kube.request("DELETE", path_of(body), _only_if_same(body))
                await self._announce(body, reason, f"deleted: {message}")
            case Evict(engine, reason, message):
                eviction = {
                    "apiVersion": "policy/v1",
                    "kind": "Eviction",
                    "metadata": {"name": engine.name},
                    "deleteOptions": _only_if_same(engine.body),
                }
                await self._kube.request("POST", f"{path_of(engine.body)}/eviction", eviction)
                await self._announce(engine.body, reason, f"evicted: {message}")
            case Bind():
                await self._bind(action)
            case SetGate():
                await self._set_gate(action)

    async def write_status(self, cache: WeightCache, status: Status) -> None:
        if status == cache.status:
            return
        body = {
            "apiVersion": f"{names.GROUP}/{names.VERSION}",
            "kind": names.KIND,
            **cache.model_copy(update={"status": status}).to_json(),
        }
        where = path(names.KIND, cache.metadata.namespace, cache.metadata.name)
        await self._kube.request("PUT", f"{where}/status", body)
        for event in decide_events(cache.status, status):
            await self._announce(body, event.reason, event.message, warning=event.warning)

    async def _ensure_token(self, cache: WeightCache) -> None:
        try:
            await self._kube.create(seeding.secret(cache, secrets.token_hex(32)))
        except ApiError as error:
            if error.code != HTTPStatus.CONFLICT:
                raise

    async def _bind(self, action: Bind) -> None:
        pod, replica = action.engine.body, action.replica
        annotations = {
            names.REPLICA_ANNOTATION: str(replica.index),
            names.DAEMON_UID_ANNOTATION: replica.uid,
            names.GPUS_ANNOTATION: ",".join(replica.gpus) or None,
        }
        patch = {
            "metadata": {"uid": action.engine.uid, "annotations": annotations},
            "spec": {
                "nodeSelector": {names.HOSTNAME_LABEL: replica.node_labels[names.HOSTNAME_LABEL]},
                "schedulingGates": [{"name": names.SCHEDULING_GATE, "$patch": "delete"}],
            },
        }
        await self._patch(path_of(pod), patch)
        await self._announce(pod, "Bound", f"bound to {replica.name} on node {replica.node}")

    async def _set_gate(self, action: SetGate) -> None:
        engine, verdict = action.engine, action.verdict
        status = str(verdict.holds)
        gate = {
            "type": names.READINESS_GATE,
            "status": status,
            "reason": verdict.reason,
            "message": verdict.message,
        }
        if engine.condition(names.READINESS_GATE).get("status") != status:
            gate["lastTransitionTime"] = self._now
        patch = {"metadata": {"uid": engine.uid}, "status": {"conditions": [gate]}}
        await self._patch(f"{path_of(engine.body)}/status", patch)
        await self._announce(engine.body, verdict.reason, verdict.message)

    async def _patch(self, where: str, patch: Object) -> None:
        await self._kube.request("PATCH", where, patch, content_type="application/strategic-merge-patch+json")

    async def _announce(self, body: Object, reason: str, message: str, *, warning: bool = False) -> None:
        log.info("%s: %s: %s", path_of(body), reason, message)
        metadata = body["metadata"]
        if "namespace" not in metadata:
            return
        event = {
            "apiVersion": "v1",
            "kind": "Event",
            "metadata": {"generateName": f"{metadata['name']}-", "namespace": metadata["namespace"]},
            "involvedObject": {
                **{field: body[field] for field in ("apiVersion", "kind")},
                **{field: metadata[field] for field in ("namespace", "name", "uid")},
            },
            "type": "Warning" if warning else "Normal",
            "reason": reason,
            "message": message[:1024],
            "source": {"component": "weightcache-operator"},
            "firstTimestamp": self._now,
            "lastTimestamp": self._now,
            "count": 1,
        }
        try:
            await self._kube.create(event)
        except ApiError as error:  # a terminating namespace takes none
            log.debug("no event recorded: %s", error)


def _only_if_same(body: Object) -> Object:
    return {"preconditions": {"uid": body["metadata"]["uid"]}}
