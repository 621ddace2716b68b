"""A stand-in kubelet for all the stand-in nodes. It runs nothing, and reports that pods run."""

import asyncio
import base64

from tests.scale import nodes
from tests.scale.api import ApiError, path_of
from tests.scale.limits import ADDRESSES
from tests.scale.objects import OWNER_LABEL, ROLE_LABEL, Key
from weightcache.protocol.tls import PEM_VARIABLE, Identity

_PARALLEL = 4


class Kubelet:
    def __init__(self, api, tasks, keepers):
        self._api, self._tasks, self._keepers = api, tasks, keepers
        self._addresses = ADDRESSES.hosts()
        self._started, self._stopped = set(), set()
        self._servers = {}
        self._slots = asyncio.Semaphore(_PARALLEL)

    def see(self, pod):
        if pod["spec"].get("nodeName", "").startswith(nodes.PREFIX):
            ending = "deletionTimestamp" in pod["metadata"]
            done, step = (self._stopped, self._stop) if ending else (self._started, self._start)
            if pod["metadata"]["uid"] not in done:
                done.add(pod["metadata"]["uid"])
                self._tasks.start(self._try(step, pod))

    async def _try(self, step, pod):
        async with self._slots:
            try:
                await step(pod)
            except ApiError as error:
                if error.status != 404:
                    raise

    async def _start(self, pod):
        metadata, ip = pod["metadata"], str(next(self._addresses))
        labels = metadata.get("labels", {})
        if labels.get(ROLE_LABEL) == "daemon":
            key = Key(metadata["namespace"], labels[OWNER_LABEL])
            keeper = await self._keepers.start(key, ip, await self._identity(pod))
            self._servers[metadata["uid"]] = keeper.server
        await self._api.patch(f"{path_of(pod)}/status", {"status": _running(pod, ip)})

    async def _identity(self, pod):
        (variable,) = (each for each in pod["spec"]["containers"][0]["env"] if each["name"] == PEM_VARIABLE)
        source, namespace = variable["valueFrom"]["secretKeyRef"], pod["metadata"]["namespace"]
        secret = await self._api.get(f"/api/v1/namespaces/{namespace}/secrets/{source['name']}")
        return Identity(base64.b64decode(secret["data"][source["key"]]))

    async def _stop(self, pod):
        if server := self._servers.pop(pod["metadata"]["uid"], None):
            await server.stop(None)
        await self._api.send("DELETE", path_of(pod), {"gracePeriodSeconds": 0})


def _running(pod, ip):
    """As large as a real status, since the controller has to read it. A pod's Ready is not modelled."""
    now = nodes.now()

    def containers(field, state):
        return [
            {
                "name": each["name"],
                "image": each["image"],
                "imageID": f"{each['image']}@sha256:{'0' * 64}",
                "containerID": f"containerd://{'0' * 64}",
                "ready": True,
                "started": "running" in state,
                "restartCount": 0,
                "state": state,
            }
            for each in pod["spec"].get(field, [])
        ]

    ended = {"exitCode": 0, "reason": "Completed", "startedAt": now, "finishedAt": now}
    kinds = "PodReadyToStartContainers", "Initialized", "ContainersReady"
    return {
        "phase": "Running",
        "podIP": ip,
        "podIPs": [{"ip": ip}],
        "startTime": now,
        "conditions": [{"type": kind, "status": "True", "lastTransitionTime": now} for kind in kinds],
        "initContainerStatuses": containers("initContainers", {"terminated": ended}),
        "containerStatuses": containers("containers", {"running": {"startedAt": now}}),
    }
