"""Reads from the cluster by which route a daemon and its engines can get the same GPUs."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from weightcache_operator.api.names import GPU_RESOURCE, Object
from weightcache_operator.api.spec import Access, Naming, Spec
from weightcache_operator.api.status import Resolved
from weightcache_operator.installation import Installation
from weightcache_operator.kube import Kube
from weightcache_operator.pods import gpus
from weightcache_operator.pods.gpus import BY_UUID, Handover
from weightcache_operator.pods.selectors import Fit

_DRA_DRIVER = "gpu.nvidia.com"
_ACCEPTS_VARIABLE = "ACCEPT_NVIDIA_VISIBLE_DEVICES_ENVVAR_WHEN_UNPRIVILEGED"


class Route(NamedTuple):
    # None for host memory.
    access: Access | None = None
    handover: Handover = BY_UUID
    # Why `Auto` found no route for this placement, and what the user can do.
    obstacle: str | None = None


class _Node(NamedTuple):
    name: str
    fit: Fit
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
    fit: Callable[[Object], Fit] = lambda node: Fit.OPEN,
) -> Route:
    """`Auto` stays with a route that is in use, so that a new DRA driver restarts no daemon.

    With no `namespace`, neither its quotas nor the nodes are read. `fit` is of the keeper's pod.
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
    must_leave = is_too_late or (spec.in_engine_pod and handover.is_refused)
    if chosen == Access.DEVICE_PLUGIN and not (must_leave and spec.gpu_access == "Auto"):
        return Route(Access.DEVICE_PLUGIN, handover)
    return await _choose(kube, installation, handover, namespace, fit, spec.in_engine_pod, is_too_late)


async def needs_sidecar(
    kube: Kube, installation: Installation, namespace: str, fit: Callable[[Object], Fit]
) -> bool:
    """For a cache that the operator is about to make, whose placement cannot be changed afterwards."""
    handover = await _read_handover(kube)
    route = await _choose(
        kube, installation, handover, namespace, fit, may_share_container=True, is_too_late=False
    )
    return route == Route(Access.SAME_CONTAINER)


async def _choose(
    kube: Kube,
    installation: Installation,
    handover: Handover,
    namespace: str | None,
    fit: Callable[[Object], Fit],
    may_share_container: bool,
    is_too_late: bool,
) -> Route:
    nodes = [_summary(each, fit(each)) async for each in kube.pages("Node")] if namespace else []
    is_ignored = handover.naming is Naming.UUID and _ignore_variable(nodes, may_share_container)
    plugin_works = installation.visible_devices and not (is_too_late or is_ignored or handover.is_refused)
    against = None
    if device_class := await kube.get("DeviceClass", None, installation.device_class):
        quotas = await kube.list("ResourceQuota", namespace, {}) if namespace else []
        by_quota = _quota_against_claims(device_class, quotas)
        with_dra = await _nodes_with_dra(kube) if namespace else set()
        # Where the class stands for the resource, a plain request can land on a node with no plugin.
        may_prefer_plugin = plugin_works and not _stands_for_requests(device_class)
        against = by_quota or _autoscaler_against_claims(nodes)
        if not (against := against or _nodes_against_claims(nodes, with_dra, may_prefer_plugin)):
            return Route(Access.DRA)
        if _has_only_dra(nodes, with_dra):
            obstacle = f"only DRA offers GPUs here, and {against}; add that limit, or set gpuAccess to DRA"
            return Route(Access.SAME_CONTAINER, obstacle=obstacle) if by_quota else Route(Access.DRA)
    if plugin_works:
        return Route(Access.DEVICE_PLUGIN, handover)
    if may_share_container:
        return Route(Access.SAME_CONTAINER)
    obstacle = (
        f"two pods cannot share a GPU, as the runtime ignores {gpus.VISIBLE_GPUS} and "
        f"{against or 'the cluster has no DRA'}; use placement Sidecar, or set gpuAccess to "
        f"{'DRA, or to ' * bool(against)}DevicePlugin if your GPU nodes do heed that variable"
    )
    return Route(Access.SAME_CONTAINER, obstacle=obstacle)


def _has_only_dra(nodes: Sequence[_Node], with_dra: set[str]) -> bool:
    """A pool with a device plugin that is scaled to zero shows no GPUs either, but has no slices."""
    ruled_out = {each.name for each in nodes if each.fit is Fit.RULED_OUT}
    return bool(with_dra - ruled_out) and all(each.name in ruled_out for each in nodes if each.has_gpus)


def _nodes_against_claims(nodes: Sequence[_Node], with_dra: set[str], may_prefer_plugin: bool) -> str | None:
    """One pool may have the DRA driver and another the device plugin, where an unlabelled pod would go."""
    offering = [at for at in nodes if at.fit is not Fit.RULED_OUT and (at.has_gpus or at.name in with_dra)]
    usable = [each for each in offering if each.fit is Fit.OPEN] or offering
    lacking = [each for each in usable if each.name not in with_dra]
    prefers_plugin = may_prefer_plugin and not any(each.ignores_variable for each in usable if each.has_gpus)
    is_against = lacking and (prefers_plugin or lacking == usable)
    return "no DRA driver offers the GPUs of its nodes" if is_against else None


def _stands_for_requests(device_class: Object) -> bool:
    return bool(device_class["spec"].get("extendedResourceName") == GPU_RESOURCE)


async def _nodes_with_dra(kube: Kube) -> set[str]:
    specs = (each["spec"] async for each in kube.pages("ResourceSlice"))
    return {each.get("nodeName", "") async for each in specs if each["driver"] == _DRA_DRIVER}


def handover_in(said: Resolved | None) -> Handover | None:
    if said and said.gpu_naming in list(Naming):
        return Handover(Naming(str(said.gpu_naming)), said.gpu_runtime_class)
    return None


async def _read_handover(kube: Kube) -> Handover:
    """The GPU Operator's settings count only where its own device plugin describes the GPUs."""
    policies = await kube.list("ClusterPolicy", None, {})
    spec = policies[0].get("spec", {}) if policies else {}
    cdi = spec.get("cdi", {})
    if (is_on := cdi.get("enabled")) is None and policies:
        # The default depends on its release, and it keeps this class only while CDI is on.
        is_on = await kube.get("RuntimeClass", None, "nvidia-cdi")
    if not (is_on and spec.get("devicePlugin", {}).get("enabled", True)):
        return Handover(is_refused=_is_hardened(spec))
    if cdi.get("nriPluginEnabled"):
        return Handover(Naming.NRI)
    return Handover(Naming.CDI, spec.get("operator", {}).get("runtimeClass") or "nvidia", _is_hardened(spec))


def _is_hardened(policy: Object) -> bool:
    """The toolkit then drops CDI names as it drops UUIDs. Its NRI plugin reads no variable."""
    toolkit = policy.get("toolkit", {})
    variables = {each["name"]: each.get("value", "") for each in toolkit.get("env") or ()}
    is_off = variables.get(_ACCEPTS_VARIABLE, "").lower() in ("false", "f", "0")
    return is_off and bool(toolkit.get("enabled", True))


def _summary(node: Object, fit: Fit) -> _Node:
    labels = node["metadata"].get("labels", {})
    autoscaler = None
    if "karpenter.sh/nodepool" in labels:
        autoscaler = "Karpenter"
    elif labels.get(gpus.GKE_POOL_LABEL, "").startswith("nap-"):
        autoscaler = "GKE's node auto-provisioning"
    has_gpus = node.get("status", {}).get("capacity", {}).get(GPU_RESOURCE, "0") != "0"
    return _Node(node["metadata"]["name"], fit, has_gpus, gpus.ignores_variable(node), autoscaler)


def _quota_against_claims(device_class: Object, quotas: Sequence[Object]) -> str | None:
    """Where the class stands for the resource, a quota counts a request and a claim alike."""
    if _stands_for_requests(device_class):
        return None
    limited = {name for each in quotas for name in each.get("spec", {}).get("hard", ())}
    of_claims = f"{device_class['metadata']['name']}.deviceclass.resource.k8s.io/devices"
    if f"requests.{GPU_RESOURCE}" in limited and of_claims not in limited:
        return f"a claim would go round this namespace's quota, which does not limit {of_claims}"
    return None


def _autoscaler_against_claims(nodes: Sequence[_Node]) -> str | None:
    autoscaler = next(filter(None, (each.autoscaler for each in nodes)), None)
    return autoscaler and f"{autoscaler} adds no node for a claim by default"


def _ignore_variable(nodes: Sequence[_Node], may_share_container: bool) -> bool:
    """One container works anywhere, so a doubt is enough for it. GPU nodes yet to come are like the rest."""
    ignoring = [each.ignores_variable for each in [each for each in nodes if each.has_gpus] or nodes]
    return any(ignoring) and (may_share_container or all(ignoring))
