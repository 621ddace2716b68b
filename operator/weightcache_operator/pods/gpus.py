"""The routes by which a daemon and its engines get the same GPUs."""

from collections.abc import Sequence
from typing import NamedTuple

from weightcache_operator.api import names
from weightcache_operator.api.asked import Asked, digest_of
from weightcache_operator.api.core import Container, EnvVar, PodBody, PodSpec
from weightcache_operator.api.names import Object
from weightcache_operator.api.spec import Naming
from weightcache_operator.api.types import WeightCache
from weightcache_operator.pods.ownership import owned_metadata, ranked
from weightcache_operator.pods.parts import add_named, containers_of, from_annotation

VISIBLE_GPUS = "NVIDIA_VISIBLE_DEVICES"
_API = "resource.k8s.io/v1"
_CLAIM_IN_POD = "weightcache-gpus"
_RESERVED = from_annotation(VISIBLE_GPUS, names.GPUS_ANNOTATION)
# NVIDIA's device plugin describes its GPUs under this kind, so an engine gets just what its daemon got.
_CDI_KIND = "k8s.device-plugin.nvidia.com/gpu"
_NRI_PREFIX = "nvidia.cdi.k8s.io/container."
GKE_POOL_LABEL = "cloud.google.com/gke-nodepool"
_NO_GKE_PLUGIN_LABEL = "gke-no-default-nvidia-gpu-device-plugin"


class Handover(NamedTuple):
    """What the container runtime needs, to give an engine the GPUs that its keeper has reserved."""

    naming: Naming = Naming.UUID
    runtime_class: str | None = None
    # NVIDIA's toolkit is set to heed the variable in privileged containers alone.
    is_refused: bool = False


BY_UUID = Handover()


def claim_name(cache_name: str, index: int, node_rank: int = 0) -> str:
    return ranked(f"{cache_name}-gpus-{index}", node_rank)


def template_name(cache: WeightCache, asked: Asked | None = None) -> str:
    """A template cannot be changed, so each choice of GPUs has its own."""
    choice = digest_of(asked.devices) if asked and asked.devices else f"x{cache.spec.gpus}"
    return f"{cache.metadata.name}-gpus-{choice}"


def claim(cache: WeightCache, name: str, device_class: str, asked: Asked | None = None) -> Object:
    metadata = owned_metadata(cache, name, names.GPUS_ROLE)
    spec = {"devices": _devices(cache, device_class, asked)}
    return {"apiVersion": _API, "kind": "ResourceClaim", "metadata": metadata, "spec": spec}


def template(cache: WeightCache, device_class: str, asked: Asked | None = None) -> Object:
    metadata = owned_metadata(cache, template_name(cache, asked), names.GPUS_ROLE)
    spec = {"spec": {"devices": _devices(cache, device_class, asked)}}
    return {"apiVersion": _API, "kind": "ResourceClaimTemplate", "metadata": metadata, "spec": spec}


def _devices(cache: WeightCache, device_class: str, asked: Asked | None) -> Object:
    exactly = {"deviceClassName": device_class, "allocationMode": "ExactCount", "count": cache.spec.gpus}
    return (asked and asked.devices) or {"requests": [{"name": "gpus", "exactly": exactly}]}


def claimed_by(spec: PodSpec) -> str | None:
    claims = spec.get("resourceClaims", ())
    return next((each.get("resourceClaimName") for each in claims if each["name"] == _CLAIM_IN_POD), None)


def use_claim(spec: PodSpec, containers: list[Container], **source: str) -> None:
    add_named(spec.setdefault("resourceClaims", []), {"name": _CLAIM_IN_POD, **source})
    for container in containers:
        add_named(container.setdefault("resources", {}).setdefault("claims", []), {"name": _CLAIM_IN_POD})


def reserve(container: Container, count: int) -> None:
    container.setdefault("resources", {}).setdefault("limits", {})[names.GPU_RESOURCE] = str(count)


def use_reserved(pod: PodBody, users: list[Container], handover: Handover) -> list[str]:
    """The keeper's container holds the reservation, and `users` get the same GPUs. Returns warnings."""
    spec, warnings = pod["spec"], []
    if handover.naming is not Naming.UUID:
        pod["metadata"]["annotations"][names.NAMING_ANNOTATION] = handover.naming.value
    if handover.runtime_class and not spec.get("runtimeClassName"):
        spec["runtimeClassName"] = handover.runtime_class
        warnings.append(f"set runtimeClassName to {handover.runtime_class}, which passes the GPUs on")
    return warnings + _set_visible(users, _RESERVED)


def hide_from_others(spec: PodSpec, users: list[Container]) -> list[str]:
    """NVIDIA's runtime heeds the variable in every container, and CUDA's images set it to `all`."""
    others = [
        each for each in containers_of(spec) if not (each in users or asks_for_gpus(each) or claims_of(each))
    ]
    return _set_visible(others, EnvVar(name=VISIBLE_GPUS, value="void"))


def _set_visible(containers: list[Container], variable: EnvVar) -> list[str]:
    warnings = []
    for container in containers:
        before = container.get("env", [])
        container["env"] = [*(each for each in before if each["name"] != VISIBLE_GPUS), variable.copy()]
        if len(container["env"]) <= len(before) and variable not in before:
            warnings.append(f"replaced {VISIBLE_GPUS} in container {container['name']}")
    return warnings


def naming_annotations(pod: PodBody, uuids: Sequence[str]) -> dict[str, str | None]:
    """They name these GPUs in the way that the pod was wired for."""
    naming = pod["metadata"]["annotations"].get(names.NAMING_ANNOTATION)
    devices = ",".join(f"{_CDI_KIND}={each}" if naming else each for each in uuids) or None
    users = (each for each in containers_of(pod["spec"]) if naming == Naming.NRI and _is_user(each))
    return {names.GPUS_ANNOTATION: devices} | {_NRI_PREFIX + each["name"]: devices for each in users}


def ignores_variable(node: Object) -> bool:
    """Bottlerocket heeds it only in a privileged container, and GKE's own device plugin has no use for it."""
    labels, system = node["metadata"].get("labels", {}), node.get("status", {}).get("nodeInfo", {})
    has_gkes_plugin = GKE_POOL_LABEL in labels and labels.get(_NO_GKE_PLUGIN_LABEL) != "true"
    return has_gkes_plugin or str(system.get("osImage")).startswith("Bottlerocket")


def is_given_gpus(container: Container) -> bool:
    """By admission, on either route that two pods can share."""
    return _is_user(container) or _CLAIM_IN_POD in claims_of(container)


def claims_of(container: Container) -> list[str]:
    return [each["name"] for each in container.get("resources", {}).get("claims", ())]


def _is_user(container: Container) -> bool:
    """The API server adds a field to the reference, so only its path is compared."""
    references = (each.get("valueFrom", {}).get("fieldRef", {}) for each in container.get("env", ()))
    return any(
        each.get("fieldPath") == _RESERVED["valueFrom"]["fieldRef"]["fieldPath"] for each in references
    )


def asks_for_gpus(container: Container) -> bool:
    return any(names.GPU_RESOURCE in amounts for amounts in _amounts(container))


def requested_by(container: Container) -> int:
    return max(int(amounts.get(names.GPU_RESOURCE, 0)) for amounts in _amounts(container))


def drop_request(container: Container) -> None:
    for amounts in _amounts(container):
        amounts.pop(names.GPU_RESOURCE, None)


def _amounts(container: Container) -> list[Object]:
    return [container.get("resources", {}).get(kind, {}) for kind in ("limits", "requests")]
