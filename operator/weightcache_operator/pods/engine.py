"""What admission adds to an engine pod. Only the operator binds it to a replica."""

from weightcache.protocol.sockets import FAILURE_FILE_VARIABLE, SOCKET_DIR_VARIABLE, TIMEOUT_VARIABLE
from weightcache_operator.api import names
from weightcache_operator.api.asked import ASKED_VARIABLE, Asked
from weightcache_operator.api.core import Container, EnvVar, PodBody, PodSpec
from weightcache_operator.api.spec import Access
from weightcache_operator.api.types import WeightCache
from weightcache_operator.pods import gpus, launch, openshift, packages, parts, restarts, sidecar, sockets
from weightcache_operator.pods.kserve import limit_download
from weightcache_operator.pods.parts import UNPRIVILEGED_UID, UnwirableError
from weightcache_operator.pods.wiring import Wiring, served
from weightcache_operator.pods.workloads import cache_named_by

_ATTACH_SECONDS = 3600  # an engine may start long before its keeper listens
_OPERATORS_OWN = (
    names.ACCESS_ANNOTATION,
    names.CHANGES_ANNOTATION,
    names.DAEMON_UID_ANNOTATION,
    names.ENGINE_ANNOTATION,
    names.GPUS_ANNOTATION,
    names.NAMING_ANNOTATION,
    names.REPLICA_ANNOTATION,
    names.SERVES_ANNOTATION,
    names.SPEC_HASH_ANNOTATION,
)
_NAMESPACES = ("hostIPC", "hostPID", "shareProcessNamespace")


def inject(
    pod: PodBody,
    cache: WeightCache | None,
    wiring: Wiring,
    operator_image: str,
    claim: str | None = None,
    image_volumes: bool = False,
    asked: Asked | None = None,
) -> list[str]:
    """Change the pod in place, and return warnings for its author.

    `claim` is the guess at a shared one. For a target, `asked` has completed the cache's spec.
    """
    metadata, spec = pod["metadata"], pod["spec"]
    metadata["labels"][names.ROLE_LABEL] = names.ENGINE_ROLE
    annotations = metadata.setdefault("annotations", {})
    parts.add_named(spec.setdefault("schedulingGates", []), {"name": names.SCHEDULING_GATE})
    parts.add_once(spec.setdefault("readinessGates", []), {"conditionType": names.READINESS_GATE})
    if is_copy(spec):
        annotations.pop(names.GPUS_ANNOTATION, None)
        return restarts.unheeded(pod)  # the operator will confirm its wiring like any other's

    for stale in _OPERATORS_OWN:
        annotations.pop(stale, None)
    annotations[names.WIRING_ANNOTATION] = str(wiring)
    engines, namespaces = engine_containers(pod), {field: spec.get(field) for field in _NAMESPACES}
    own_runtime_class = spec.get("runtimeClassName")
    wiring.apply_to(pod)
    own_keeper = cache if wiring.sidecar else None
    # A target's model, variables and rights are those of its engine's container.
    is_shared = wiring.access is Access.SAME_CONTAINER or wiring.has_target
    host = _host(engines) if own_keeper and is_shared else None
    likely = [host] if host else _on_gpus(pod, engines, cache)
    users, warnings = _take_gpu_requests(spec, likely, wiring, cache)
    warnings += limit_download(pod, cache.spec) if cache else []
    servers = []
    if cache and wiring.engine:
        servers = launch.wire(pod, engines, likely, cache, wiring, warnings)
    # Without its cache, a server's pod is left as it is, and is made again once that exists.
    elif cache or not any(map(launch.may_run_a_server, engines)):
        restarts.wire(pod, engines)

    sockets.add_volume(spec, None if own_keeper else cache_named_by(metadata["labels"]))
    resolved = cache.resolved if cache else None
    if image_volumes and not own_keeper:
        packages.add_image_volume(spec, operator_image)
    else:
        packages.add_copier(spec, operator_image, for_keeper=bool(own_keeper))
    if own_keeper and host:
        sidecar.wrap(spec, host, own_keeper)
        if wiring.access:
            gpus.reserve(host, own_keeper.spec.gpus)
    is_same_image = resolved and cache and (not asked or resolved.image == cache.spec.engine.image)
    image_path = resolved.python_path if resolved and is_same_image else None
    for container in engines:
        if sockets.drop_own_folder(container):
            warnings.append(f"replaced {SOCKET_DIR_VARIABLE} in container {container['name']}")
        _connect_loader(container, has_keeper=container is host)
        packages.supply(spec, container, cache.spec.engine.image if cache else None, image_path)

    if own_keeper:
        annotations |= {names.SPEC_HASH_ANNOTATION: str(wiring.sidecar), names.REPLICA_ANNOTATION: "own"}
        annotations[names.SERVES_ANNOTATION] = served(own_keeper.spec)
        if not host:
            _add_sidecar(spec, own_keeper, users, servers, wiring, operator_image)
    elif claim:
        gpus.use_claim(spec, users, resourceClaimName=claim)
    if wiring.access is Access.DEVICE_PLUGIN:
        warnings += gpus.use_reserved(pod, users, wiring.handover)
    if spec.get("runtimeClassName") != own_runtime_class:
        warnings += gpus.hide_from_others(spec, users or likely)
    openshift.fit_engine_pod(pod)
    if asked:
        value = asked.model_dump_json(exclude_defaults=True)
        spec["containers"][0].setdefault("env", []).append(EnvVar(name=ASKED_VARIABLE, value=value))
    warnings += [
        f"set {field} to {str(not before).lower()}, as the transport or the placement needs"
        for field, before in namespaces.items()
        if bool(before) != bool(spec.get(field))
    ]
    if warnings:
        annotations[names.CHANGES_ANNOTATION] = "\n".join(warnings)
    return warnings


def is_copy(spec: PodSpec) -> bool:
    """Of a wired pod. Its volumes tell, since a copy may have lost its annotations."""
    ours = {packages.VOLUME, sockets.VOLUME}
    taken = ours.intersection(each.get("name") for each in spec.get("volumes", ()))
    if taken and taken != ours:
        raise UnwirableError(f"the volume {taken.pop()} has the name of one that WeightCache adds: rename it")
    return bool(taken)


def engine_containers(pod: PodBody) -> list[Container]:
    containers: list[Container] = pod["spec"].get("containers") or []
    listed = pod["metadata"]["annotations"].get(names.CONTAINERS_ANNOTATION, "").replace(",", " ").split()
    if not containers:
        raise UnwirableError("the pod has no container: add the engine's")
    by_name = {container.get("name", ""): container for container in containers}
    if unknown := [name for name in listed if name not in by_name]:
        raise UnwirableError(
            f"{names.CONTAINERS_ANNOTATION} names {unknown[0]}, which is no container here: "
            f"name some of {', '.join(by_name)}"
        )
    return [by_name[name] for name in dict.fromkeys(listed)] or containers


def _connect_loader(container: Container, *, has_keeper: bool) -> None:
    sockets.mount(container, writable=has_keeper)
    last_words = container.get("terminationMessagePath") or "/dev/termination-log"
    parts.add_variables(
        container,
        EnvVar(name=TIMEOUT_VARIABLE, value=str(_ATTACH_SECONDS)),
        EnvVar(name=FAILURE_FILE_VARIABLE, value=parts.literal(last_words)),
    )


def _host(engines: list[Container]) -> Container:
    candidates = list(filter(gpus.asks_for_gpus, engines)) or engines
    if len(candidates) > 1:
        raise UnwirableError(
            f"the daemon must run in the engine's container: name that one in {names.CONTAINERS_ANNOTATION}"
        )
    return candidates[0]


def _on_gpus(pod: PodBody, engines: list[Container], cache: WeightCache | None) -> list[Container]:
    """A proxy or a log shipper beside the engine must not reach the GPUs."""
    if len(engines) == 1 or pod["metadata"]["annotations"].get(names.CONTAINERS_ANNOTATION, "").strip(", "):
        return engines
    evident = [each for each in engines if gpus.asks_for_gpus(each) or launch.may_run_a_server(each)]
    of_image = [each for each in engines if cache and packages.runs_image(each, cache.spec.engine.image)]
    return evident or (of_image or engines)[:1]


def _take_gpu_requests(
    spec: PodSpec, engines: list[Container], wiring: Wiring, cache: WeightCache | None
) -> tuple[list[Container], list[str]]:
    """The containers that will use the cache's GPUs. A request of their own would book a second set."""
    if wiring.access is None:
        return [], []
    # Within one pod, the kubelet itself reuses an init container's devices.
    reused = wiring.sidecar and wiring.access is not Access.DRA
    users = [*engines, *filter(gpus.asks_for_gpus, () if reused else spec.get("initContainers", ()))]
    count = cache.spec.gpus if cache else 1
    warnings = [
        f"container {container['name']} gets its WeightCache's GPUs ({count}) "
        f"in place of those that it asked for ({gpus.requested_by(container)})"
        for container in users
        if gpus.asks_for_gpus(container)
        and (wiring.access is not Access.SAME_CONTAINER or gpus.requested_by(container) != count)
    ]
    for container in users:
        gpus.drop_request(container)
        warnings += [
            f"container {container['name']} keeps its claim {name} and gets its WeightCache's GPUs too: "
            "if that claim is for GPUs, remove it from the pod, which would book both"
            for name in gpus.claims_of(container)
        ]
    return users, warnings


def _add_sidecar(
    spec: PodSpec,
    cache: WeightCache,
    users: list[Container],
    servers: list[Container],
    wiring: Wiring,
    operator_image: str,
) -> None:
    """The keeper starts vLLM or SGLang too, so it takes the engine's user and its /dev/shm."""
    first = servers[0] if servers else None
    container = sidecar.sidecar(spec, cache, _uid_of(spec, first) if first else UNPRIVILEGED_UID)
    if first and (mount := parts.shared_memory_mount(first)) and not parts.shared_memory_mount(container):
        parts.add_mounts(container, mount)
    if wiring.access is Access.DRA:
        gpus.use_claim(spec, [container, *users], resourceClaimTemplateName=gpus.template_name(cache))
    elif wiring.access:
        gpus.reserve(container, cache.spec.gpus)
        sidecar.await_gpus(spec, operator_image)


def _uid_of(pod: PodSpec, container: Container) -> int:
    """An image's own user cannot be seen from here, so ours stands in for it."""
    uids = ((each.get("securityContext") or {}).get("runAsUser") for each in (container, pod))
    return next((uid for uid in uids if uid is not None), UNPRIVILEGED_UID)
