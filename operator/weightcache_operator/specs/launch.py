"""What admission adds to a container that runs vLLM or SGLang."""

import posixpath
import random

from weightcache.protocol.command_lines import matching
from weightcache.protocol.command_lines.dialects import DIALECTS, VLLM
from weightcache.protocol.sockets import STARTED_PORT_VARIABLE
from weightcache_operator.api import names
from weightcache_operator.api.names import Object
from weightcache_operator.api.spec import Spec
from weightcache_operator.api.types import WeightCache
from weightcache_operator.specs import invocations, keeper, packages, restarts
from weightcache_operator.specs.misses import MANUAL, is_manual, objection
from weightcache_operator.specs.parts import UnwirableError, add_named, shared_memory_mount
from weightcache_operator.specs.wiring import Wiring

_LAUNCH = [*keeper.PROGRAM, "launch", "--"]
_RUN = [*keeper.PROGRAM, "run"]
_START_SECONDS = 7200  # the wait for the daemon, and then the engine's own start
_HOST_PORTS = range(20000, 29000)  # for pods that share their node's, and below the node ports
_NOT_ARGUMENTS = ("sh", "bash", "python", "python3")


def wire(
    pod: Object, containers: list[Object], cache: WeightCache, wiring: Wiring, warnings: list[str]
) -> list[Object]:
    """Returns those of the containers that run the engine."""
    spec, dialect = pod["spec"], DIALECTS[cache.spec.engine.name]
    if (mode := restarts.mode_of(pod)) and (obstacle := _obstacle_to_run(pod, cache.spec)):
        raise UnwirableError(obstacle)
    of_image = [each for each in containers if packages.runs_image(each, cache.spec.engine.image)]
    if is_manual(pod):
        servers = of_image or containers
        if len(servers) > 1:
            raise UnwirableError(
                f"name the container that starts the engine in {names.CONTAINERS_ANNOTATION}"
            )
    else:
        for container in containers if dialect is VLLM else ():
            _spell_out_entrypoint(container)
        servers = [each for each in containers if invocations.find(each, dialect)]
    if not servers:
        raise UnwirableError(_how_to_launch(cache.spec))
    if problem := objection({**pod, "spec": {**spec, "containers": servers}}, cache):
        raise UnwirableError(f"it would miss WeightCache {cache.metadata.name}: {problem}")

    first_port = random.choice(_HOST_PORTS) if spec.get("hostNetwork") else names.STARTED_PORT
    for port, container in enumerate(servers, first_port):
        for each in reversed(invocations.find(container, dialect)):
            if mode:
                _check_forkable(each, mode)
                invocations.put_before(container, each, [*_RUN, *restarts.run_arguments(pod, container)])
            elif not (each.is_launched or is_manual(pod)):
                invocations.put_before(container, each, _LAUNCH)
        if not container.get("startupProbe"):
            add_named(container, "env", {"name": STARTED_PORT_VARIABLE, "value": str(port)})
            probe = {"tcpSocket": {"port": port}, "periodSeconds": 1, "failureThreshold": _START_SECONDS}
            container["startupProbe"] = probe
        keeper.mount_models(spec, container, cache.spec)  # the engine may name the daemon's path
        if wiring.host_namespaces and (mount := shared_memory_mount(container)):
            container["volumeMounts"].remove(mount)
            warnings.append(f"removed /dev/shm from container {container['name']}: ipc needs the node's")
    return servers


def may_run_vllm(container: Object) -> bool:
    return _has_stock_entrypoint(container) or bool(invocations.find(container, VLLM))


def _obstacle_to_run(pod: Object, spec: Spec) -> str | None:
    if spec.nodes > 1:
        return f"an engine that spans nodes must restart on all of them: remove {names.RUN_ANNOTATION}"
    if is_manual(pod):
        return (
            f"with {names.LAUNCH_ANNOTATION}: {MANUAL} no command is changed: "
            f"put `{' '.join(_RUN)} --` before the engine yourself, and remove {names.RUN_ANNOTATION}"
        )
    return None


def _check_forkable(invocation: invocations.Invocation, mode: str) -> None:
    if mode == "standby" and (problem := matching.why_no_standby(invocation.options)):
        raise UnwirableError(f"{problem}: change that, or set {names.RUN_ANNOTATION} to fork")
    if invocation.is_launched:
        raise UnwirableError(
            f"its command already has `weightcache launch` or `run`: remove that, or {names.RUN_ANNOTATION}"
        )
    if switches := invocation.program[1:-2]:
        raise UnwirableError(
            f"{names.RUN_ANNOTATION} forks the engine from a Python of its own, which would not get "
            f"{' '.join(switches)}: remove that, or set a variable such as PYTHONUNBUFFERED instead"
        )


def _how_to_launch(spec: Spec) -> str:
    dialect = DIALECTS[spec.engine.name]
    no_ray = ". Use --nnodes and --node-rank, not Ray" if spec.nodes > 1 else ""
    return (
        f"no container's command shows `{dialect.name} serve` or `python3 -m {dialect.modules[0]}`. "
        "If the image's entrypoint is that, write it out as `command`. "
        f"Where a script starts the engine, put `{' '.join(_LAUNCH)}` before that command, "
        "which adds --load-format weightcache. "
        f"Then give the pod the annotation {names.LAUNCH_ANNOTATION}: {MANUAL}{no_ray}"
    )


def _has_stock_entrypoint(container: Object) -> bool:
    return "vllm-openai" in posixpath.basename(container.get("image", "")) and not container.get("command")


def _spell_out_entrypoint(container: Object) -> None:
    """vLLM's image has the entrypoint `vllm serve`, and most Deployments give it arguments alone."""
    given = invocations.words_of(container)
    if not _has_stock_entrypoint(container) or not given or invocations.find(container, VLLM):
        return
    if given[0] == "serve":
        container["command"] = ["vllm"]
    elif not given[0].endswith((".sh", ".py")) and posixpath.basename(given[0]) not in _NOT_ARGUMENTS:
        container["command"] = ["vllm", "serve"]
