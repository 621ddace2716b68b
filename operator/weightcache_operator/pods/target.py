"""Reads what a replica must be like off a pod of a cache's target, before that pod is wired."""

import posixpath
from contextlib import suppress

from weightcache.engines.dialect import MODEL, REVISION, TENSOR
from weightcache.engines.options import Options, is_known
from weightcache.engines.registry import AUTO, SERVERS, TITLES
from weightcache.errors import SettingsError
from weightcache.protocol.fingerprint import HUB_NAME, HUB_SCHEME, OCI_SCHEME, STORE_SCHEMES
from weightcache_operator.api import names
from weightcache_operator.api.asked import Asked, digest_of
from weightcache_operator.api.core import Container, PodBody
from weightcache_operator.api.names import Object
from weightcache_operator.api.spec import Spec
from weightcache_operator.pods import gpus, invocations, kserve, launch, likeness
from weightcache_operator.pods.parts import UnwirableError, mount_of

_GIVE_IT = "make a WeightCache with a targetRef, a model and an engine.name, and put its name in the label"


def ask(pod: PodBody, containers: list[Container], spec: Spec, devices: Object) -> Asked:
    container, options = _engine(pod, containers, spec)
    resources = container.get("resources", {})
    has_devices = any("/" in each for each in resources.get("limits", ()))
    if (has_devices or resources.get("claims")) and not gpus.asks_for_gpus(container):
        raise UnwirableError(
            f"ask for GPUs with {names.GPU_RESOURCE}, or under placement Pod with one ResourceClaimTemplate "
            "for a fixed number of GPUs alone: a cache can share no other device or claim"
        )
    asked = Asked(
        model="" if spec.model else _model(pod, container, options),
        engine=options.dialect.name if options else AUTO,
        image="" if spec.engine.image else container.get("image", ""),
        args=_for_builder(options) if options else [],
        gpus=gpus.requested_by(container),
        devices=devices if gpus.asks_for_gpus(container) else {},
        nodes=int(pod["metadata"]["annotations"].get(names.SET_SIZE_ANNOTATION, 1)),
        pod=likeness.of_pod(pod, container),
        container=likeness.of_container(container),
        apart=likeness.apart(pod),
        spread=likeness.spread(pod),
    )
    if spec.in_engine_pod and asked.nodes > 1:
        raise UnwirableError("an engine that spans nodes needs a WeightCache with placement Pod")
    return asked.model_copy(update={"weights": weights_of(asked, spec)})


def weights_of(asked: Asked, spec: Spec) -> str:
    return digest_of(_deciding(asked, spec.model or asked.model))


def _engine(pod: PodBody, containers: list[Container], spec: Spec) -> tuple[Container, Options | None]:
    dialects = {
        each.dialect.name: each.dialect for name, each in SERVERS.items() if spec.engine.name in (AUTO, name)
    }
    found: list[tuple[Container, Options | None]] = []
    for container in containers:
        for dialect in dialects.values():
            launch.spell_out_entrypoint(spelt := container.copy(), dialect)
            found += [(container, each) for each in invocations.shown(pod, spelt, dialect)[:1]]
    likely = list(filter(gpus.asks_for_gpus, containers)) or containers
    are_listed = pod["metadata"]["annotations"].get(names.CONTAINERS_ANNOTATION, "").strip(", ")
    found = found or [(each, None) for each in (likely[:1] if are_listed else likely)]
    if len(found) > 1:
        raise UnwirableError(f"name the container that runs the engine in {names.CONTAINERS_ANNOTATION}")
    ((container, options),) = found
    # A spec that gives the model may be for a program of the user's own, with any arguments.
    if options or spec.model or invocations.is_manual(pod):
        return container, options
    guesses = (launch.as_for_stock_image(container, each) for each in dialects.values())
    return container, next(filter(None, guesses), None)


def _model(pod: PodBody, container: Container, options: Options | None) -> str:
    if options is None:
        raise UnwirableError(f"no container's command shows {' or '.join(TITLES)} and its model: {_GIVE_IT}")
    model, revision = options.get(MODEL) or "", options.get(REVISION)
    if model.startswith((*STORE_SCHEMES, OCI_SCHEME)) and is_known(model):
        return model.rstrip("/")
    if not (is_known(f"{model}{revision}") and (model.startswith("/") or HUB_NAME.fullmatch(model))):
        raise UnwirableError(
            f"the model {model!r} is no hub name or path that admission can read: {_GIVE_IT}"
        )
    if not model.startswith("/"):
        return HUB_SCHEME + (f"{model}@{revision}" if revision else model)
    if image := kserve.modelcar_image(pod, posixpath.normpath(model)):
        return OCI_SCHEME + image
    mount = mount_of(container, model)
    if mount and not likeness.writers(pod["spec"].get("initContainers", []), [mount]):
        for volume in pod["spec"].get("volumes", ()):
            if volume.get("name") == mount.get("name") and volume.keys() & {"emptyDir", "ephemeral"}:
                raise UnwirableError(
                    f"the model is on the volume {volume['name']}, which no other pod can read: "
                    "put it on a claim"
                )
    return posixpath.normpath(model)


def _for_builder(options: Options) -> list[str]:
    """Without what the keeper chooses itself, and what only the running container will know."""
    engine, kept = SERVERS[options.dialect.name], []
    for option in options.given:
        if all(map(is_known, option.words)):
            with suppress(SettingsError):
                kept += engine.settle(Options(options.dialect, (option,))).words
        elif option.flag in options.dialect.shaping:
            raise UnwirableError(f"{option.flag} decides the weights, so write its value out")
    # Or the keeper would spread the model over every GPU, where the engine alone would not.
    return kept if options.get(TENSOR) else [*kept, f"{TENSOR}=1"]


def _deciding(asked: Asked, model: str) -> list[object]:
    """What may change the weights, or tie a replica to some of the pods."""
    mount = mount_of(Container(volumeMounts=asked.container["volumeMounts"]), model)
    variables = asked.container["env"]
    found: list[object] = [asked.model, asked.engine, asked.image, asked.gpus, asked.nodes, mount]
    found += [each for each in asked.pod["volumes"] if "persistentVolumeClaim" in each]
    found += [asked.devices] if asked.devices else []
    if mount:
        found += [each for each in asked.pod["volumes"] if each.get("name") == mount.get("name")]
        found += [
            *likeness.writers(asked.pod["initContainers"], [mount]),
            "subPathExpr" in mount and variables,
        ]
    if asked.engine in SERVERS:
        dialect = SERVERS[asked.engine].dialect
        found += [Options.parse(dialect, asked.args).deciding_weights(), asked.container.get("envFrom")]
        found += [each for each in variables if dialect.owns_variable(each["name"])]
    return found
