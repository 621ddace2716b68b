"""A spec as the arguments of `weightcache serve`, with the paths at which that finds the models."""

import re
from collections.abc import Iterator
from contextlib import suppress

from weightcache.engines.dialect import TENSOR, Dialect
from weightcache.engines.options import Options
from weightcache.engines.registry import SERVERS
from weightcache.errors import SettingsError
from weightcache.protocol.fingerprint import OCI_SCHEME, PVC_SCHEME
from weightcache.protocol.manifest import DEFAULT_COMPONENT
from weightcache.protocol.status import Tier
from weightcache_operator.api import names
from weightcache_operator.api.core import PodSpec, Volume
from weightcache_operator.api.residency import Residency
from weightcache_operator.api.spec import Component, Spec
from weightcache_operator.pods.parts import claim_of, containers_of, literal

_MODELS_PATH = "/mnt/weightcache-model"
_IN_IMAGE = "models"  # where KServe looks
_MOUNTED = (PVC_SCHEME, OCI_SCHEME)
_MOUNT_POINT = re.compile(rf"(?<![\w/]){_MODELS_PATH}[\w-]*")


def serve_arguments(spec: Spec, *more: str) -> list[str]:
    main, *others = _components(spec)
    arguments = [
        *(f"--component={each.name}={_path_of(spec, each.model)}" for each in others),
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
        _path_of(spec, main.model),
    ]
    return list(map(literal, arguments))


def _server_arguments(spec: Spec, dialect: Dialect) -> list[str]:
    """GPUs that no other parallelism takes go to tensor parallelism."""
    options = Options.parse(dialect, spec.engine.args)
    with suppress(SettingsError):  # the keeper will report it
        if options.get(TENSOR) is None and (size := spec.gpus * spec.nodes // options.ranks) > 1:
            return [*options.words, f"{TENSOR}={size}"]
    return options.words


def volume_paths(spec: Spec) -> dict[str, str]:
    """Where each `pvc://CLAIM` and `oci://IMAGE` is mounted."""
    urls = dict.fromkeys(_split(at.model)[0] for at in _components(spec) if at.model.startswith(_MOUNTED))
    return {url: f"{_MODELS_PATH}-{index}" if index else _MODELS_PATH for index, url in enumerate(urls)}


def _path_of(spec: Spec, model: str) -> str:
    if not model.startswith(_MOUNTED):
        return model
    url, path = _split(model)
    return f"{volume_paths(spec)[url]}/{path}"


def _url_of(volume: Volume) -> str | None:
    if claim := claim_of(volume):
        return PVC_SCHEME + claim
    return f"{OCI_SCHEME}{image.get('reference')}" if (image := volume.get("image")) else None


def with_volumes_named(message: str, pod: PodSpec) -> str:
    """A keeper knows only where a volume is mounted, which the spec's author never wrote."""
    urls = {each["name"]: _url_of(each) for each in pod.get("volumes", ())}
    mounted = {
        mount["mountPath"]: url
        for container in containers_of(pod)
        for mount in container.get("volumeMounts", ())
        if (url := urls.get(mount["name"]))
    }
    return _MOUNT_POINT.sub(lambda found: mounted.get(found[0], found[0]), message)


def _split(model: str) -> tuple[str, str]:
    """The volume's URL, and the path in it."""
    if model.startswith(OCI_SCHEME):
        return model, _IN_IMAGE
    claim, _, path = model.removeprefix(PVC_SCHEME).partition("/")
    return PVC_SCHEME + claim, path


def _components(spec: Spec) -> list[Component]:
    if spec.dialect:
        arguments = _server_arguments(spec, spec.dialect)
    else:
        # The later wins.
        arguments = [*[f"--tensor-parallel={spec.gpus}"] * (spec.gpus > 1), *spec.engine.args]
    main = Component.model_construct(
        name=DEFAULT_COMPONENT, model=spec.model, engine=spec.engine.name, args=arguments, tier=spec.tier
    )
    return [main, *spec.components]


def _flags(component: Component) -> Iterator[str]:
    named = [f"--name={component.model}"] * component.model.startswith(_MOUNTED)
    given = (
        [f"--engine-arg={each}" for each in component.args] if component.engine in SERVERS else component.args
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
