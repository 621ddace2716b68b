"""What a keeper needs, in whichever container it runs."""

from collections.abc import Iterator
from contextlib import suppress

from weightcache.errors import SettingsError
from weightcache.protocol.command_lines.dialects import DIALECTS, TENSOR
from weightcache.protocol.command_lines.options import Options
from weightcache.protocol.manifest import DEFAULT_COMPONENT
from weightcache.protocol.status import Tier
from weightcache_operator.api import names
from weightcache_operator.api.names import Object
from weightcache_operator.api.residency import Residency
from weightcache_operator.api.spec import PVC_SCHEME, Component, Spec
from weightcache_operator.api.template import Resources
from weightcache_operator.api.types import WeightCache
from weightcache_operator.specs import memory, seeding
from weightcache_operator.specs.parts import (
    UNPRIVILEGED_UID,
    add_named,
    add_once,
    give_home,
    literal,
    restricted,
)

PROGRAM = ["python3", "-m", "weightcache_daemon"]
_MODELS_PATH = "/mnt/weightcache-model"
_DOWNLOADS_PATH = "/mnt/weightcache-downloads"
_REQUESTS = {"cpu": "100m", "memory": f"{memory.BASE_MEBIBYTES}Mi"}


def status_address(ip: str) -> str:
    return f"[{ip}]:{names.STATUS_PORT}" if ":" in ip else f"{ip}:{names.STATUS_PORT}"


def uid_of(spec: Spec) -> int:
    context = spec.pod_template.security_context
    return UNPRIVILEGED_UID if context is None or context.run_as_user is None else context.run_as_user


def engine_options(spec: Spec) -> Options:
    """For vLLM or SGLang. GPUs that no other parallelism takes go to tensor parallelism."""
    options = Options.parse(DIALECTS[spec.engine.name], spec.engine.args)
    with suppress(SettingsError):  # the keeper will report it
        if options.get(TENSOR) is None and (size := spec.gpus * spec.nodes // options.ranks) > 1:
            return options.plus(f"{TENSOR}={size}")
    return options


def serve_arguments(spec: Spec, *more: str) -> list[str]:
    main, *others = _components(spec)
    arguments = [
        *(f"--component={each.name}={locate(spec, each.model)}" for each in others),
        *(flag for each in (main, *others) for flag in _flags(each)),
        f"--device={'cuda' if spec.gpus else 'cpu'}",
        f"--transport={spec.transport}",
        f"--autotune={spec.autotune.lower()}",
        f"--max-tokens={spec.warmup.max_tokens}",
        f"--warmup-timeout={spec.warmup.timeout_seconds}",
        *([f"--warmup={spec.warmup.function}"] if spec.warmup.function else []),
        *_residency_flags(spec.residency),
        "--any-user",  # the volume decides who can reach the socket
        "--no-release",  # or one engine could close the gate of all the others
        f"--status-address=[::]:{names.STATUS_PORT}",
        f"--http-address=[::]:{names.HTTP_PORT}",
        *more,
        "--",
        locate(spec, main.model),
    ]
    return list(map(literal, arguments))


def own_container(pod: Object, cache: WeightCache, name: str, uid: int) -> Object:
    """For a keeper alone. The caller adds its command and puts it in the pod."""
    given = cache.spec.pod_template.resources or Resources()
    requests = {kind: amount for kind, amount in _REQUESTS.items() if kind not in given.limits}
    container = {
        "name": name,
        "image": cache.spec.engine.image,
        "resources": {"requests": requests | given.requests, "limits": dict(given.limits)},
        "securityContext": restricted(uid),
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
    equip(pod, container, cache)
    give_home(pod, container)
    return container


def equip(pod: Object, container: Object, cache: WeightCache) -> None:
    """Give a container the models, the credentials and the template's settings."""
    spec, template = cache.spec, cache.spec.pod_template
    add_named(pod, "imagePullSecrets", *(each.to_json() for each in template.image_pull_secrets))
    add_named(pod, "volumes", *(each.to_json() for each in template.volumes))
    add_once(container, "volumeMounts", *(each.to_json() for each in template.volume_mounts))
    add_named(container, "env", *(each.to_json() for each in template.env))
    add_named(container, "env", *seeding.variables(cache))
    if secret := spec.hub.token_secret:
        add_named(container, "env", {"name": "HF_TOKEN", "valueFrom": {"secretKeyRef": secret.to_json()}})
    if spec.hub.download_claim:
        _mount(pod, container, spec.hub.download_claim, _DOWNLOADS_PATH, read_only=False)
        add_named(container, "env", {"name": "HF_HUB_CACHE", "value": _DOWNLOADS_PATH})
    mount_models(pod, container, spec)


def mount_models(pod: Object, container: Object, spec: Spec) -> None:
    for claim, path in _claim_paths(spec).items():
        _mount(pod, container, claim, path, read_only=True)


def _components(spec: Spec) -> list[Component]:
    if spec.engine.name in DIALECTS:
        arguments = engine_options(spec).words
    else:
        arguments = [
            *[f"--tensor-parallel={spec.gpus}"] * (spec.gpus > 1),
            *spec.engine.args,
        ]  # the later wins
    main = Component.model_construct(
        name=DEFAULT_COMPONENT, model=spec.model, engine=spec.engine.name, args=arguments, tier=spec.tier
    )
    return [main, *spec.components]


def _flags(component: Component) -> Iterator[str]:
    named = [f"--name={component.model}"] * component.model.startswith(PVC_SCHEME)
    given = (
        [f"--engine-arg={each}" for each in component.args]
        if component.engine in DIALECTS
        else component.args
    )
    tier = [f"--tier={component.tier.lower()}"] * (component.tier != Tier.GPU)
    for argument in (*named, f"--engine={component.engine}", *tier, *given):
        flag, has_value, value = argument.partition("=")
        yield f"{flag}={component.name}={value}" if has_value else flag


def _residency_flags(residency: Residency) -> list[str]:
    values = {
        "--workload": residency.workload,
        "--probe-size": residency.probe_size,
        "--gpu-memory": residency.gpu_memory,
        "--park-after": residency.idle_seconds,
    }
    return [
        *(f"{flag}={value}" for flag, value in values.items() if value is not None),
        *["--no-promotion"] * (not residency.promotion),
        *["--parking"] * residency.parking,
    ]


def _claim_paths(spec: Spec) -> dict[str, str]:
    models = (each.model for each in _components(spec) if each.model.startswith(PVC_SCHEME))
    claims = dict.fromkeys(model.removeprefix(PVC_SCHEME).partition("/")[0] for model in models)
    return {claim: f"{_MODELS_PATH}-{index}" if index else _MODELS_PATH for index, claim in enumerate(claims)}


def locate(spec: Spec, model: str) -> str:
    if not model.startswith(PVC_SCHEME):
        return model
    claim, _, path = model.removeprefix(PVC_SCHEME).partition("/")
    return f"{_claim_paths(spec)[claim]}/{path}"


def _mount(pod: Object, container: Object, claim: str, path: str, *, read_only: bool) -> None:
    """A pod that names one claim in two volumes may never start, so one that is there is used."""
    volumes = pod.setdefault("volumes", [])
    sources = ((at, at.get("persistentVolumeClaim")) for at in volumes)
    volume = next(
        (at for at, its in sources if isinstance(its, dict) and its.get("claimName") == claim), None
    )
    if volume is None:
        source = {"claimName": claim, "readOnly": read_only}
        volumes.append(volume := {"name": path.rpartition("/")[2], "persistentVolumeClaim": source})
    add_once(container, "volumeMounts", {"name": volume["name"], "mountPath": path, "readOnly": read_only})
