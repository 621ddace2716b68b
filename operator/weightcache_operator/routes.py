"""Reads from the cluster by which route a daemon and its engines can get the same GPUs."""

from collections.abc import Sequence
from typing import NamedTuple

from weightcache_operator.api.names import GPU_RESOURCE, Object
from weightcache_operator.api.spec import Access, Naming, Spec
from weightcache_operator.api.status import Resolved
from weightcache_operator.installation import Installation
from weightcache_operator.kube import Kube
from weightcache_operator.pods import gpus
from weightcache_operator.pods.gpus import BY_UUID, Handover


class Route(NamedTuple):
    # None for host memory.
    access: Access | None = None
    handover: Handover = BY_UUID
    # Why `Auto` did not take a DeviceClass that is there.
    against_claims: str | None = None


class _Node(NamedTuple):
    has_gpus: bool
    ignores_variable: bool
    autoscaler: str | None


async def guess_route(kube: Kube, installation: Installation, spec: Spec, said: Resolved | None) -> Route:
    """For the webhook, which cannot wait for a list of nodes. The controller mends a wrong guess."""
    in_use = said.gpu_access if said else None
    return await resolve_route(kube, installation, spec, in_use, handover_in(said), None)


async def resolve_route(
    kube: Kube,
    installation: Installation,
    spec: Spec,
    in_use: str | None,
    handover: Handover | None,
    namespace: str | None,
) -> Route:
    """`Auto` stays with a route that is in use, so that a new DRA driver restarts no daemon.

    With no `namespace`, neither its quotas nor the nodes are read.
    """
    if not spec.gpus:
        return Route()
    if spec.target_ref and spec.in_engine_pod:
        return Route(Access.SAME_CONTAINER)
    chosen = in_use if spec.gpu_access == "Auto" else spec.gpu_access
    if chosen in (Access.DRA, Access.SAME_CONTAINER):
        return Route(Access(str(chosen)))
    handover = handover or await _read_handover(kube)
    # A sidecar learns its GPUs once its pod runs, and by then the runtime has read the annotations.
    is_too_late = spec.in_engine_pod and handover.naming is Naming.NRI
    if chosen == Access.DEVICE_PLUGIN and not (is_too_late and spec.gpu_access == "Auto"):
        return Route(Access.DEVICE_PLUGIN, handover)
    return await _choose(kube, installation, handover, namespace, spec.in_engine_pod, is_too_late)


async def needs_sidecar(kube: Kube, installation: Installation, namespace: str) -> bool:
    """For a cache that the operator is about to make, whose placement cannot be changed afterwards."""
    route = await _choose(kube, installation, await _read_handover(kube), namespace, True, False)
    return route.access is Access.SAME_CONTAINER


async def _choose(
    kube: Kube,
    installation: Installation,
    handover: Handover,
    namespace: str | None,
    may_share_container: bool,
    is_too_late: bool,
) -> Route:
    nodes = [_summary(each) async for each in kube.pages("Node")] if namespace else []
    against = None
    if device_class := await kube.get("DeviceClass", None, installation.device_class):
        quotas = await kube.list("ResourceQuota", namespace, {}) if namespace else []
        if not (against := _against_claims(device_class, nodes, quotas)):
            return Route(Access.DRA)
    is_ignored = handover.naming is Naming.UUID and _ignore_variable(nodes, may_share_container)
    if is_too_late or is_ignored or not installation.visible_devices:
        return Route(Access.SAME_CONTAINER, against_claims=against)
    return Route(Access.DEVICE_PLUGIN, handover)


def handover_in(said: Resolved | None) -> Handover | None:
    if said and said.gpu_naming in list(Naming):
        return Handover(Naming(str(said.gpu_naming)), said.gpu_runtime_class)
    return None


async def _read_handover(kube: Kube) -> Handover:
    """The GPU Operator's settings count only where its own device plugin describes the GPUs."""
    policies = await kube.list("ClusterPolicy", None, {})
    spec = policies[0].get("spec", {}) if policies else {}
    cdi = spec.get("cdi", {})
    if not (cdi.get("enabled") and spec.get("devicePlugin", {}).get("enabled", True)):
        return BY_UUID
    if cdi.get("nriPluginEnabled"):
        return Handover(Naming.NRI)
    return Handover(Naming.CDI, spec.get("operator", {}).get("runtimeClass") or "nvidia")


def _summary(node: Object) -> _Node:
    labels = node["metadata"].get("labels", {})
    autoscaler = None
    if "karpenter.sh/nodepool" in labels:
        autoscaler = "Karpenter"
    elif labels.get(gpus.GKE_POOL_LABEL, "").startswith("nap-"):
        autoscaler = "GKE's node auto-provisioning"
    has_gpus = node.get("status", {}).get("capacity", {}).get(GPU_RESOURCE, "0") != "0"
    return _Node(has_gpus, gpus.ignores_variable(node), autoscaler)


def _against_claims(device_class: Object, nodes: Sequence[_Node], quotas: Sequence[Object]) -> str | None:
    """Where the class stands for the resource, the cluster treats a request and a claim alike."""
    if device_class["spec"].get("extendedResourceName") == GPU_RESOURCE:
        return None
    limited = {name for each in quotas for name in each.get("spec", {}).get("hard", ())}
    of_claims = f"{device_class['metadata']['name']}.deviceclass.resource.k8s.io/devices"
    if f"requests.{GPU_RESOURCE}" in limited and of_claims not in limited:
        return f"a claim would go round this namespace's quota, which does not limit {of_claims}"
    autoscaler = next(filter(None, (each.autoscaler for each in nodes)), None)
    return autoscaler and f"{autoscaler} adds no node for a claim by default"


def _ignore_variable(nodes: Sequence[_Node], may_share_container: bool) -> bool:
    """One container works anywhere, so a doubt is enough. A daemon pod is refused only on proof."""
    with_gpus = [each for each in nodes if each.has_gpus]
    if may_share_container:
        return any(each.ignores_variable for each in with_gpus or nodes)
    return bool(with_gpus) and all(each.ignores_variable for each in with_gpus)
