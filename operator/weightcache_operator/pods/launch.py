"""What admission adds to a container that runs vLLM or SGLang."""

import json
import posixpath
import random

from weightcache.engines.dialect import INTERCEPT_VARIABLE, MODEL, TRIPPED, Dialect
from weightcache.engines.options import Options
from weightcache.engines.registry import DIALECTS, SERVERS
from weightcache.protocol.fingerprint import HUB_SCHEME
from weightcache.protocol.sockets import STARTED_PORT_VARIABLE
from weightcache_operator.api import names
from weightcache_operator.api.core import Container, EnvVar, PodBody, PodSpec
from weightcache_operator.api.spec import Access, Spec
from weightcache_operator.api.types import WeightCache
from weightcache_operator.pods import invocations, keeper, packages, restarts
from weightcache_operator.pods.invocations import MANUAL, is_manual
from weightcache_operator.pods.parts import UnwirableError, add_variables, mount_of, shared_memory_mount
from weightcache_operator.pods.wiring import Wiring

_LAUNCH = [*keeper.PROGRAM, "launch", "--"]
_RUN = [*keeper.PROGRAM, "run"]
_START_SECONDS = 7200  # the wait for the daemon, and then the engine's own start
_HOST_PORTS = range(20000, 29000)  # for pods that share their node's, and below the node ports
_NOT_ARGUMENTS = ("sh", "bash", "python", "python3")


def wire(
    pod: PodBody,
    containers: list[Container],
    likely: list[Container],
    cache: WeightCache,
    wiring: Wiring,
    warnings: list[str],
) -> list[Container]:
    """Returns the containers that run the engine, which are the `likely` ones if no command shows it."""
    spec, dialect = pod["spec"], SERVERS[cache.spec.engine.name].dialect
    if restarts.mode_of(pod):
        _check_restartable(pod, cache.spec)
    of_image = [each for each in containers if packages.runs_image(each, cache.spec.engine.image)]
    if is_manual(pod):
        servers = of_image or containers
        if len(servers) > 1:
            raise UnwirableError(
                f"name the container that starts the engine in {names.CONTAINERS_ANNOTATION}"
            )
    else:
        for container in containers:
            spell_out_entrypoint(container, dialect)
        servers = [each for each in containers if invocations.find(each, dialect)]
    is_hidden = not servers
    servers = servers or likely

    first_port = random.choice(_HOST_PORTS) if spec.get("hostNetwork") else names.STARTED_PORT
    for port, container in enumerate(servers, first_port):
        _put_launcher_before(pod, container, dialect)
        if is_hidden:
            _intercept(pod, container, dialect)
        elif not container.get("startupProbe"):
            add_variables(container, EnvVar(name=STARTED_PORT_VARIABLE, value=str(port)))
            probe = {"tcpSocket": {"port": port}, "periodSeconds": 1, "failureThreshold": _START_SECONDS}
            container["startupProbe"] = probe
        keeper.mount_models(spec, container, cache.spec)  # the engine may name the daemon's path
        claim = _unused_hub_claim(spec, container, cache.spec)
        if claim and wiring.access is not Access.SAME_CONTAINER:
            warnings.append(
                f"the daemon downloads the model again, and not to the claim {claim}: "
                "give the WeightCache a targetRef, or a hub.downloadClaim"
            )
        if wiring.host_namespaces and (mount := shared_memory_mount(container)):
            container["volumeMounts"].remove(mount)
            warnings.append(f"removed /dev/shm from container {container['name']}: ipc needs the node's")
    return servers


def may_run_a_server(container: Container) -> bool:
    return any(_may_run(container, each) for each in DIALECTS.values())


def _may_run(container: Container, dialect: Dialect) -> bool:
    is_shown = invocations.find(container, dialect) or invocations.evaluated(container, dialect)
    return bool(is_shown) or _has_stock_entrypoint(container, dialect)


def _launcher(pod: PodBody, container: Container) -> list[str]:
    return [*_RUN, *restarts.run_arguments(pod, container)] if restarts.mode_of(pod) else _LAUNCH


def _put_launcher_before(pod: PodBody, container: Container, dialect: Dialect) -> None:
    mode = restarts.mode_of(pod)
    for options in invocations.shown(pod, container, dialect):
        _check_options(options, mode)
    for each in reversed(invocations.find(container, dialect)):
        if mode:
            _check_forkable(each)
        if not (each.is_launched or is_manual(pod)):
            invocations.put_before(container, each, _launcher(pod, container))


def _intercept(pod: PodBody, container: Container, dialect: Dialect) -> None:
    """Our sitecustomize finds the engine's command as it starts, and our plugin finds an embedded vLLM."""
    for other in DIALECTS.values():
        if other is not dialect and _may_run(container, other):
            raise UnwirableError(
                f"no container's command shows `{dialect.name} serve`, and {container['name']} runs "
                f"{other.title}: name a cache whose engine is {other.name}"
            )
    plan = {"starts": dialect.starts, "through": " ".join(_launcher(pod, container)[1:])}
    add_variables(
        container,
        EnvVar(name=INTERCEPT_VARIABLE, value=json.dumps(plan)),
        EnvVar(name=dialect.tripwire, value=TRIPPED),
    )
    # An embedded engine opens no port of ours, and its own probe must not end the wait for the daemon.
    if (probe := container.get("livenessProbe")) and not container.get("startupProbe"):
        tries = _START_SECONDS // (probe.get("periodSeconds") or 10)
        container["startupProbe"] = probe | {"failureThreshold": max(tries, probe.get("failureThreshold", 1))}


def _unused_hub_claim(pod: PodSpec, container: Container, spec: Spec) -> str | None:
    """The claim that holds this container's downloads, unless the daemon has it or one of its own."""
    if spec.target_ref or spec.hub.download_claim or not spec.model.startswith(HUB_SCHEME):
        return None
    given = {each["name"]: each.get("value") for each in container.get("env", ())}
    home = given.get("HF_HOME") or f"{given.get('HOME') or '/root'}/.cache/huggingface"
    mount = mount_of(container, given.get("HF_HUB_CACHE") or f"{home}/hub") or {}
    own = keeper.users_claims(at for at in pod.get("volumes", ()) if at["name"] == mount.get("name"))
    daemons = keeper.users_claims(at.to_json() for at in spec.pod_template.volumes)
    return min(own - daemons, default=None)


def _check_restartable(pod: PodBody, spec: Spec) -> None:
    if spec.nodes > 1:
        raise UnwirableError(
            f"an engine that spans nodes must restart on all of them: remove {names.RUN_ANNOTATION}"
        )
    if is_manual(pod):
        raise UnwirableError(
            f"with {names.LAUNCH_ANNOTATION}: {MANUAL} no command is changed: "
            f"put `{' '.join(_RUN)} --` before the engine yourself, and remove {names.RUN_ANNOTATION}"
        )


def _check_options(options: Options, mode: str | None) -> None:
    if refusal := next(options.unsupported(), None):
        raise UnwirableError(refusal)
    if mode == "standby" and (problem := SERVERS[options.dialect.name].why_no_standby(options)):
        raise UnwirableError(f"{problem}: change that, or set {names.RUN_ANNOTATION} to fork")


def _check_forkable(invocation: invocations.Invocation) -> None:
    if invocation.is_launched:
        raise UnwirableError(
            f"its command already has `weightcache launch` or `run`: remove that, or {names.RUN_ANNOTATION}"
        )
    if switches := invocation.program[1:-2]:
        raise UnwirableError(
            f"{names.RUN_ANNOTATION} forks the engine from a Python of its own, which would not get "
            f"{' '.join(switches)}: remove that, or set a variable such as PYTHONUNBUFFERED instead"
        )


def _has_stock_entrypoint(container: Container, dialect: Dialect) -> bool:
    image = posixpath.basename(container.get("image", ""))
    return bool(dialect.stock_image and dialect.stock_image in image and not container.get("command"))


def as_for_stock_image(container: Container, dialect: Dialect) -> Options | None:
    """Arguments alone that name a model, as a copy of the stock image would take them under any name.

    This guess only chooses what a replica holds. The image's entrypoint is left as it is.
    """
    spelt = container | Container(image=dialect.stock_image or "")
    spell_out_entrypoint(spelt, dialect)
    found = (each.options for each in invocations.find(spelt, dialect))
    return next((each for each in found if "/" in (each.get(MODEL) or "")), None)


def spell_out_entrypoint(container: Container, dialect: Dialect) -> None:
    """Most Deployments give such an image arguments alone."""
    given = invocations.words_of(container)
    if not _has_stock_entrypoint(container, dialect) or not given or invocations.find(container, dialect):
        return
    if given[0] == "serve":
        container["command"] = [dialect.name]
    elif not given[0].endswith((".sh", ".py")) and posixpath.basename(given[0]) not in _NOT_ARGUMENTS:
        container["command"] = [dialect.name, "serve"]
