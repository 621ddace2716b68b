"""Clears the nodes before an uninstall, while the controller and the node agents still run."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable
from pathlib import PurePosixPath

from weightcache_operator.api import names
from weightcache_operator.api.names import Object
from weightcache_operator.kube import ApiError, Kube, connect, path_of
from weightcache_operator.pods.ownership import controller_of, is_going, reference_to
from weightcache_operator.pods.parts import picked
from weightcache_operator.pods.sockets import VOLUME_PREFIX

log = logging.getLogger(__name__)

# Together these are within the five minutes for which Helm waits.
_DRAIN_SECONDS = 180
_SWEEP_SECONDS = 60
_MOUNT = "/parent"
# The agent empties the folder. It cannot remove it, as that is its mount point.
_SWEEP = 'until [ ! -e "$0" ] || rmdir "$0" 2>/dev/null; do sleep 1; done'


async def run(namespace: str, daemon_set: str) -> None:
    """It never fails, since a folder that stays is no reason to refuse an uninstall."""
    kube = await connect()
    try:
        await _until(lambda: _deleted_caches_are_gone(kube), _DRAIN_SECONDS)
        if volumes := await _volumes(kube):
            log.warning(
                "the folders of %s stay on the nodes, as each still has a cache or a pod. A cache is made "
                "again while its workload has the label %s: %s, so take that off before you delete it",
                ", ".join(sorted({"/".join(_cache_of(each)) for each in volumes})),
                names.CACHE_LABEL,
                names.AUTO_CACHE,
            )
        else:
            await _sweep(kube, namespace, daemon_set)
    except ApiError as error:
        log.warning("folders may stay on the nodes: %s", error)
    finally:
        await kube.close()


async def _volumes(kube: Kube) -> list[Object]:
    return await kube.list("PersistentVolume", None, {names.ROLE_LABEL: names.SOCKETS_ROLE})


def _cache_of(volume: Object) -> tuple[str, str]:
    labels = volume["metadata"]["labels"]
    return labels[names.OWNER_NAMESPACE_LABEL], labels[names.OWNER_LABEL]


async def _deleted_caches_are_gone(kube: Kube) -> bool:
    """Only the controller evicts their engines, and a volume stays until its last pod has gone."""
    for volume in await _volumes(kube):
        cache = None
        with contextlib.suppress(ApiError):  # our rights in a namespace are deleted with it
            cache = await kube.get(names.KIND, *_cache_of(volume))
        if (
            not cache
            or is_going(cache)
            or VOLUME_PREFIX + cache["metadata"]["uid"] != volume["metadata"]["name"]
        ):
            return False
    return True


async def _sweep(kube: Kube, namespace: str, daemon_set: str) -> None:
    async def unswept() -> list[str]:
        pods = await kube.list("Pod", namespace, {"app.kubernetes.io/component": "sweeper"})
        return [each["spec"]["nodeName"] for each in pods if each["status"]["phase"] != "Succeeded"]

    async def is_swept() -> bool:
        return not await unswept()

    agents = await kube.list("Pod", namespace, {"app.kubernetes.io/component": "node-agent"})
    ours = (each for each in agents if controller_of(each).get("name") == daemon_set)
    made = [await kube.create(sweeper(each)) for each in ours if each["status"]["phase"] == "Running"]
    await _until(is_swept, _SWEEP_SECONDS)
    if nodes := await unswept():
        log.warning("a folder stays on %s", ", ".join(nodes))
    for pod in made:
        await kube.request("DELETE", path_of(pod), {"gracePeriodSeconds": 0})


def sweeper(agent: Object) -> Object:
    """A pod like the agent, which sees the folder's parent. The agent runs for too long to be given that."""
    spec = agent["spec"]
    root = PurePosixPath(next(each["hostPath"]["path"] for each in spec["volumes"] if "hostPath" in each))
    like = next(each for each in spec["containers"] if each["name"] == "node-agent")
    container = {
        **picked(like, ("image", "imagePullPolicy", "resources", "securityContext")),
        "name": "sweeper",
        "command": ["sh", "-c", _SWEEP, f"{_MOUNT}/{root.name}"],
        "volumeMounts": [{"name": "parent", "mountPath": _MOUNT}],
    }
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {
            "generateName": "weightcache-sweeper-",
            "namespace": agent["metadata"]["namespace"],
            "labels": {"app.kubernetes.io/component": "sweeper"},
            "ownerReferences": [reference_to(agent)],
        },
        "spec": {
            **picked(spec, ("nodeName", "tolerations", "imagePullSecrets", "serviceAccountName")),
            "restartPolicy": "Never",
            "automountServiceAccountToken": False,
            "containers": [container],
            "volumes": [{"name": "parent", "hostPath": {"path": str(root.parent), "type": "Directory"}}],
        },
    }


async def _until(check: Callable[[], Awaitable[bool]], seconds: float) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            while not await check():
                await asyncio.sleep(1)
