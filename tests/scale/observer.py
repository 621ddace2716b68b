"""What the API server's watches show, which owes nothing to the operator's own account."""

import asyncio
import time
from collections import Counter, defaultdict

from tests.scale.api import path_of
from tests.scale.limits import within
from tests.scale.objects import CACHE_LABEL, DAEMON_UID, ENGINES_EACH, GATE, Key
from tools.sandbox.cluster import SYSTEM_NAMESPACE, condition

WATCHED = {
    "WeightCache": "/apis/weightcache.io/v1alpha1/weightcaches",
    "Pod": "/api/v1/pods",
    "PersistentVolumeClaim": "/api/v1/persistentvolumeclaims",
    "PersistentVolume": "/api/v1/persistentvolumes",
    "Event": "/api/v1/events",
}


class Observer:
    def __init__(self, on_pod):
        self._on_pod = on_pod
        self.ready = set()
        # Each cache's engines that are bound and run, and those whose gates are open.
        self.running, self.open = defaultdict(set), defaultdict(set)
        # The gate's reason on each pod that has one, by path.
        self.reasons = {}
        self.changes = Counter()
        self.last_change, self.last_changed = time.perf_counter(), None
        self._waiters = {}

    async def start(self, api, tasks):
        for where in WATCHED.values():
            tasks.start(self._follow(api.watch(where, await api.version(where))))

    def gates_open(self, key):
        return len(self.open[key]) == ENGINES_EACH

    def engines_run(self, key):
        return len(self.running[key]) == ENGINES_EACH

    async def moment(self, check, what):
        """When a watch first made the check true. It runs on every change, so it must be cheap."""
        seen = self._waiters[check] = asyncio.get_running_loop().create_future()
        try:
            async with within(30, what):
                return await seen
        finally:
            del self._waiters[check]

    async def _follow(self, watch):
        async for change, body in watch:
            kind, exists = body["kind"], change != "DELETED"
            if kind == "Pod":
                self._see_pod(body, exists)
            elif kind == "WeightCache":
                key = Key(body["metadata"]["namespace"], body["metadata"]["name"])
                _mark(self.ready, key, exists and condition(body, "Ready").get("status") == "True")
            if _counts(body):
                self.changes[kind] += 1
                self.last_change, self.last_changed = time.perf_counter(), path_of(body)
            for check, seen in self._waiters.items():
                if not seen.done() and check():
                    seen.set_result(time.perf_counter())

    def _see_pod(self, pod, exists):
        metadata, gate = pod["metadata"], condition(pod, GATE)
        if exists:
            self._on_pod(pod)
        if gate:
            self.reasons[path_of(pod)] = gate.get("reason")
        if cache := metadata.get("labels", {}).get(CACHE_LABEL):
            key, name = Key(metadata["namespace"], cache), metadata["name"]
            bound = exists and DAEMON_UID in metadata.get("annotations", {})
            _mark(self.running[key], name, bound and pod["status"].get("phase") == "Running")
            _mark(self.open[key], name, bound and gate.get("status") == "True")


def _mark(members, member, belongs):
    (members.add if belongs else members.discard)(member)


def _counts(body):
    """Not the operator's own pods, nor others' Events: the scheduler updates its own minutes later."""
    if body["kind"] == "Event":
        return body.get("source", {}).get("component") == "weightcache-operator"
    return body["metadata"].get("namespace") != SYSTEM_NAMESPACE
