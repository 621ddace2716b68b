"""A keeper in the engine's own pod: as a native sidecar, or in the engine's container."""

from weightcache_operator.api import names
from weightcache_operator.api.core import Container, PodSpec, Volume, VolumeMount
from weightcache_operator.api.spec import Spec
from weightcache_operator.api.types import WeightCache
from weightcache_operator.pods import keeper, packages, parts, sockets
from weightcache_operator.pods.parts import UnwirableError
from weightcache_operator.pods.serve import serve_arguments

_LINGER = "--linger=2"  # no container ends, so only the keeper itself can tell the operator why it failed
_METRICS_PORT = {"name": "wc-metrics", "containerPort": names.HTTP_PORT}  # the engine may use `metrics`
_GPUS_VOLUME = "weightcache-gpus"
_AWAIT_GPUS = f"trap 'exit 1' TERM; until test -s /{_GPUS_VOLUME}/uuids; do sleep 0.2; done"


def sidecar(pod: PodSpec, cache: WeightCache, uid: int) -> Container:
    """Add it to the pod. It has no probes and never exits, as either would make a serving pod unready."""
    _check_volumes(pod, cache.spec)
    container = keeper.own_container(pod, cache, names.SIDECAR_CONTAINER, uid)
    container |= {"restartPolicy": "Always", "command": _supervisor(cache.spec), "ports": [_METRICS_PORT]}
    sockets.mount(container, writable=True)
    packages.supply(pod, container, cache.spec.engine.image)
    pod["initContainers"].append(container)
    if not pod.get("hostPID"):
        pod["shareProcessNamespace"] = True
    return container


def await_gpus(pod: PodSpec, operator_image: str) -> None:
    """Hold the engine back until the operator has noted which GPUs the sidecar was given."""
    items = [{"path": "uuids", **parts.annotation_field(names.GPUS_ANNOTATION)}]
    parts.add_volumes(pod, Volume(name=_GPUS_VOLUME, downwardAPI={"items": items}))
    mount = VolumeMount(name=_GPUS_VOLUME, mountPath=f"/{_GPUS_VOLUME}")
    # The kubelet may start the next container from an older copy of the pod than the file shows, and so
    # with no GPUs in its variable. For the one after that, it has taken the pod anew.
    for name in (_GPUS_VOLUME, f"{_GPUS_VOLUME}-again"):
        waiter = parts.helper(pod, name, operator_image, ["sh", "-c", _AWAIT_GPUS], mount)
        parts.add_named(pod.setdefault("initContainers", []), waiter)


def wrap(pod: PodSpec, container: Container, cache: WeightCache) -> None:
    """Run the keeper and the engine's own command under one supervisor."""
    if not container.get("command"):
        raise UnwirableError(
            f"the daemon must run in container {container.get('name')}, and admission cannot see an image's "
            "entrypoint: write it out as that container's `command`"
        )
    _check_volumes(pod, cache.spec)
    restart = parts.restart_policy(pod, container)
    container["command"] = [*_supervisor(cache.spec), f"--restart={restart}", "--", *container["command"]]
    parts.add_named(container.setdefault("ports", []), _METRICS_PORT)
    keeper.equip(pod, container, cache)


def _check_volumes(pod: PodSpec, spec: Spec) -> None:
    """Or the keeper would load whatever the pod has under that name."""
    own = {volume["name"]: volume for volume in pod.get("volumes", ())}
    for volume in spec.pod_template.volumes:
        if own.get(volume.name) not in (None, volume.to_json()):
            raise UnwirableError(
                f"this pod and its WeightCache's podTemplate both have a volume {volume.name}: "
                "rename one, or leave it out of the podTemplate to use the pod's"
            )


def _supervisor(spec: Spec) -> list[str]:
    return [
        *keeper.PROGRAM,
        "supervise",
        *(f"--serve={each}" for each in serve_arguments(spec, _LINGER)),
    ]
