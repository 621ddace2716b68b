"""Stand-in nodes: Node objects with no kubelet, kept Ready through their Leases."""

import asyncio
from datetime import UTC, datetime

from tests.scale.api import path_of
from tests.scale.limits import within

PREFIX = "stand-in-"
_COUNT = 20
_RENEW_SECONDS = 10


def now():
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")


def _node(name):
    room = {"cpu": "100000", "memory": "1000Ti", "ephemeral-storage": "1000Ti", "pods": "100000"}
    ready = {"type": "Ready", "status": "True", "lastHeartbeatTime": now(), "lastTransitionTime": now()}
    return {
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {"name": name, "labels": {"kubernetes.io/hostname": name, "kubernetes.io/os": "linux"}},
        "status": {"capacity": room, "allocatable": room, "conditions": [ready]},
    }


def _lease(name):
    return {
        "apiVersion": "coordination.k8s.io/v1",
        "kind": "Lease",
        "metadata": {"namespace": "kube-node-lease", "name": name},
        "spec": {"holderIdentity": name, "leaseDurationSeconds": 40, "renewTime": now()},
    }


async def replace_real_nodes(api, tasks):
    """The real ones keep the operator's pods, and take no more."""
    for node in (await api.get("/api/v1/nodes"))["items"]:
        await api.patch(f"/api/v1/nodes/{node['metadata']['name']}", {"spec": {"unschedulable": True}})
    names = [f"{PREFIX}{index}" for index in range(_COUNT)]
    for name in names:
        await api.create(_lease(name))
        await api.create(_node(name))
    tasks.start(_renew(api, names))
    async with within(90, "the stand-in nodes to lose their not-ready taint"):
        for name in names:
            while (await api.get(f"/api/v1/nodes/{name}"))["spec"].get("taints"):
                await asyncio.sleep(0.5)


async def _renew(api, names):
    while True:
        for name in names:
            await api.patch(path_of(_lease(name)), {"spec": {"renewTime": now()}})
            await asyncio.sleep(_RENEW_SECONDS / len(names))
