"""What admission adds to a container that runs vLLM or SGLang, and why it may refuse to."""

import posixpath
from collections.abc import Iterator

from weightcache.protocol.command_lines import matching
from weightcache.protocol.command_lines.dialects import DIALECTS, MODEL, PLUGIN, VLLM
from weightcache.protocol.command_lines.options import Options
from weightcache.protocol.fingerprint import HUB_SCHEME, split_hub_name
from weightcache_operator.api import names
from weightcache_operator.api.names import Object
from weightcache_operator.api.spec import PVC_SCHEME, Access, Spec
from weightcache_operator.api.status import Resolved
from weightcache_operator.api.types import WeightCache
from weightcache_operator.specs import invocations, keeper, packages
from weightcache_operator.specs.parts import UNPRIVILEGED_UID, UnwirableError, give_home, shared_memory_mount
from weightcache_operator.specs.wiring import Wiring

_MANUAL = "manual"
_START_SECONDS = 7200  # the wait for the daemon, and then the engine's own start


def wire(
    pod: Object, containers: list[Object], cache: WeightCache, wiring: Wiring, warnings: list[str]
) -> list[Object]:
    """Returns those of the containers that run the engine."""
    spec, dialect = pod["spec"], DIALECTS[cache.spec.engine.name]
    if cache.spec.nodes > 1 and pod["metadata"]["labels"].keys().isdisjoint(
        {names.SET_LABEL, names.WORKER_LABEL}
    ):
        raise UnwirableError(
            f"its WeightCache spans {cache.spec.nodes} nodes: use a LeaderWorkerSet of that size"
        )
    of_image = [each for each in containers if packages.runs_image(each, cache.spec.engine.image)]
    is_manual = pod["metadata"]["annotations"].get(names.LAUNCH_ANNOTATION) == _MANUAL
    if is_manual:
        servers = of_image or containers
    else:
        for container in of_image if dialect is VLLM else ():
            _spell_out_entrypoint(container)
        servers = [each for each in containers if invocations.find(each, dialect)]
    if not servers:
        raise UnwirableError(_how_to_launch(cache.spec))
    if problem := objection({**spec, "containers": servers}, cache):
        raise UnwirableError(f"it would miss WeightCache {cache.metadata.name}: {problem}")

    pod["metadata"]["annotations"][names.ENGINE_ANNOTATION] = cache.spec.engine.name
    for port, container in enumerate(servers, names.STARTED_PORT):
        unlaunched = [
            each for each in invocations.find(container, dialect) if not (each.is_launched or is_manual)
        ]
        for each in reversed(unlaunched):
            invocations.put_before(container, each, _launcher(cache.spec, f"--started-port={port}"))
        if unlaunched:
            probe = {"tcpSocket": {"port": port}, "periodSeconds": 1, "failureThreshold": _START_SECONDS}
            container.setdefault("startupProbe", probe)
        keeper.mount_models(spec, container, cache.spec)  # SGLang knows a model by its path
        if cache.spec.is_native:
            _match_user(
                spec, container, uid_in(spec, servers[0]) if wiring.uid is None else wiring.uid, wiring
            )
        if wiring.host_namespaces and (mount := shared_memory_mount(container)):
            container["volumeMounts"].remove(mount)
            warnings.append(f"removed /dev/shm from container {container['name']}: ipc needs the node's")
    return servers


def objection(pod: Object, cache: WeightCache) -> str | None:
    """Why the engines in this pod's spec would miss the cache, as far as their words show."""
    spec, status = cache.spec, cache.status
    resolved = status.resolved if status.observed_generation == cache.metadata.generation else None
    held = keeper.engine_options(spec)
    for container in pod["containers"]:
        for each in invocations.find(container, held.dialect):
            problems = (
                *_other_model(each.options, pod, container, spec, resolved),
                *matching.unsupported(each.options),
                *matching.misses(
                    each.options, held, resolved.dtype if resolved else None, inherits=spec.is_native
                ),
            )
            if problems:
                return "; ".join(problems)
    return None


def uid_in(pod: Object, container: Object) -> int:
    """An image's own user cannot be seen from here, so ours stands in for it."""
    given = _given_uid(pod, container)
    return UNPRIVILEGED_UID if given is None else given


def _launcher(spec: Spec, *flags: str) -> list[str]:
    return [*keeper.PROGRAM, "launch", *["--plugin"] * (spec.engine.name == PLUGIN), *flags, "--"]


def _how_to_launch(spec: Spec) -> str:
    dialect = DIALECTS[spec.engine.name]
    flags = "--load-format weightcache" if spec.engine.name == PLUGIN else dialect.client_flags
    return (
        f"no container's command shows `{dialect.name} serve` or `python3 -m {dialect.modules[0]}`. "
        f"Where your script starts the engine, put `{' '.join(_launcher(spec))}` before that command, "
        f"which adds {flags}. "
        f"Then give the pod a readiness probe and the annotation {names.LAUNCH_ANNOTATION}: {_MANUAL}"
    )


def _spell_out_entrypoint(container: Object) -> None:
    """vLLM's image has the entrypoint `vllm serve`, and most Deployments give it arguments alone."""
    given = invocations.words_of(container)
    if container.get("command") or not given or invocations.find(container, VLLM):
        return
    if given[0] == "serve":
        container["command"] = ["vllm"]
    elif not given[0].endswith((".sh", ".py")) and posixpath.basename(given[0]) not in (
        "sh",
        "bash",
        "python3",
    ):
        container["command"] = ["vllm", "serve"]


def _given_uid(pod: Object, container: Object) -> int | None:
    uids = ((each.get("securityContext") or {}).get("runAsUser") for each in (container, pod))
    return next((uid for uid in uids if uid is not None), None)


def _match_user(pod: Object, container: Object, uid: int, wiring: Wiring) -> None:
    given = _given_uid(pod, container)
    if given is None and wiring.access is not Access.SAME_CONTAINER:
        container["securityContext"] = {**(container.get("securityContext") or {}), "runAsUser": uid}
        if uid:
            give_home(pod, container)
    elif given not in (None, uid):
        raise UnwirableError(
            f"container {container['name']} runs as uid {given}, and the daemon serves only its own, {uid}: "
            f"set the WeightCache's podTemplate.securityContext.runAsUser to {given}"
        )


def _other_model(
    options: Options, pod: Object, container: Object, spec: Spec, resolved: Resolved | None
) -> Iterator[str]:
    asked, revision = options.get(MODEL), options.get("--revision")
    if asked is None:
        if options.get("--config") is None and all(map(matching.is_known, options.words)):
            yield "give the model right after `serve`, or with --model"
    elif matching.is_known(asked):
        if spec.model.startswith(HUB_SCHEME):
            name, pinned = split_hub_name(spec.model)
            commit = resolved and resolved.revision
            is_same = asked == name
            if (
                revision
                and matching.is_known(revision)
                and commit
                and revision not in (pinned or "main", commit)
            ):
                yield f"the engine asks for revision {revision} and the cache holds {pinned or commit}"
        else:
            held = map(posixpath.normpath, (spec.model, keeper.locate(spec, spec.model)))
            is_same = not {posixpath.normpath(asked), _on_claim(pod, container, asked)}.isdisjoint(held)
        if not is_same:
            yield f"the engine asks for the model {asked} and the cache holds {spec.model}"


def _on_claim(pod: Object, container: Object, path: str) -> str | None:
    """As `pvc://CLAIM/PATH`, normalised."""
    claims = {each.get("name"): each.get("persistentVolumeClaim") for each in pod.get("volumes", ())}
    for mount in sorted(container.get("volumeMounts", ()), key=lambda each: -len(each.get("mountPath", ""))):
        root = mount.get("mountPath", "").rstrip("/")
        if f"{path}/".startswith(f"{root}/"):
            claim = claims.get(mount.get("name"))
            inside = f"{mount.get('subPath', '')}/{path[len(root) :]}"
            return posixpath.normpath(f"{PVC_SCHEME}{claim.get('claimName')}/{inside}") if claim else None
    return None
