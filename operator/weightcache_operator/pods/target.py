"""Reads what a replica must be like off a pod of a cache's target, before that pod is wired."""

import copy
import posixpath
from contextlib import suppress

from weightcache.engines import matching
from weightcache.engines.dialect import MODEL, TENSOR
from weightcache.engines.options import Options
from weightcache.engines.registry import AUTO, SERVERS
from weightcache.errors import SettingsError
from weightcache.protocol.fingerprint import HUB_NAME, HUB_SCHEME
from weightcache_operator.api import names
from weightcache_operator.api.asked import Asked, digest_of
from weightcache_operator.api.core import Container, PodBody
from weightcache_operator.api.names import Object
from weightcache_operator.api.spec import Spec
from weightcache_operator.pods import gpus, invocations, launch
from weightcache_operator.pods.parts import UnwirableError, mount_of
from weightcache_operator.pods.selectors import REQUIRED, selects

_OF_POD = (
    *("nodeSelector", "tolerations", "priorityClassName", "runtimeClassName", "serviceAccountName"),
    *("imagePullSecrets", "securityContext", "hostAliases", "dnsPolicy", "dnsConfig"),
)
_OF_CONTAINER = ("envFrom", "imagePullPolicy", "workingDir")
_TOKEN_PATH = "/var/run/secrets/kubernetes.io/serviceaccount"
_GIVE_IT = "make a WeightCache with a targetRef and a model, and put its name in the label"


def ask(pod: PodBody, containers: list[Container], spec: Spec) -> Asked:
    container, options = _engine(containers, spec)
    if container.get("resources", {}).get("claims"):
        raise UnwirableError(f"ask for GPUs with {names.GPU_RESOURCE}: the cache makes any ResourceClaim")
    shared = _container_parts(container)
    asked = Asked(
        model="" if spec.model else _model(pod, container, options),
        engine=options.dialect.name if options else AUTO,
        image="" if spec.engine.image else container.get("image", ""),
        args=_for_builder(options) if options else [],
        gpus=gpus.requested_by(container),
        nodes=int(pod["metadata"]["annotations"].get(names.SET_SIZE_ANNOTATION, 1)),
        pod=_pod_parts(pod, shared),
        container=shared,
        apart=[each["topologyKey"] for each in _terms(pod, "podAntiAffinity", of_itself=True)],
    )
    return asked.model_copy(update={"weights": digest_of(_deciding(asked, spec.model or asked.model))})


def _engine(containers: list[Container], spec: Spec) -> tuple[Container, Options | None]:
    dialects = {
        each.dialect.name: each.dialect for name, each in SERVERS.items() if spec.engine.name in (AUTO, name)
    }
    found: list[tuple[Container, Options | None]] = []
    for container in containers:
        for dialect in dialects.values():
            launch.spell_out_entrypoint(spelt := container.copy(), dialect)
            found += [(container, each.options) for each in invocations.find(spelt, dialect)[:1]]
    found = found or [(each, None) for each in list(filter(gpus.asks_for_gpus, containers)) or containers]
    if len(found) > 1:
        raise UnwirableError(f"name the container that runs the engine in {names.CONTAINERS_ANNOTATION}")
    return found[0]


def _model(pod: PodBody, container: Container, options: Options | None) -> str:
    if options is None:
        raise UnwirableError(f"no container's command shows vLLM or SGLang and its model: {_GIVE_IT}")
    model, revision = options.get(MODEL) or "", options.get("--revision")
    if not (matching.is_known(f"{model}{revision}") and (model.startswith("/") or HUB_NAME.fullmatch(model))):
        raise UnwirableError(
            f"the model {model!r} is no hub name or path that admission can read: {_GIVE_IT}"
        )
    if not model.startswith("/"):
        return HUB_SCHEME + (f"{model}@{revision}" if revision else model)
    mount = mount_of(container, model)
    for volume in pod["spec"].get("volumes", ()):
        if mount and mount.get("name") == volume.get("name") and volume.keys() & {"emptyDir", "ephemeral"}:
            raise UnwirableError(
                f"the model is on the volume {volume['name']}, which no other pod can read: put it on a claim"
            )
    return posixpath.normpath(model)


def _for_builder(options: Options) -> list[str]:
    """Without what the keeper chooses itself, and what only the running container will know."""
    engine, kept = SERVERS[options.dialect.name], []
    for option in options.given:
        if all(map(matching.is_known, option.words)):
            with suppress(SettingsError):
                kept += engine.settle(Options(options.dialect, (option,))).words
        elif option.flag in options.dialect.shaping:
            raise UnwirableError(f"{option.flag} decides the weights, so write its value out")
    # Or the keeper would spread the model over every GPU, where the engine alone would not.
    return kept if options.get(TENSOR) else [*kept, f"{TENSOR}=1"]


def _container_parts(container: Container) -> Object:
    parts: Object = {field: value for field, value in container.items() if field in _OF_CONTAINER}
    parts["env"] = [
        each
        for each in container.get("env", ())
        if not each["name"].startswith("WEIGHTCACHE_") and "resourceFieldRef" not in each.get("valueFrom", {})
    ]
    mounts = container.get("volumeMounts", ())
    parts["volumeMounts"] = [each for each in mounts if each.get("mountPath") != _TOKEN_PATH]
    context = container.get("securityContext", {})
    parts["securityContext"] = {field: value for field, value in context.items() if field != "privileged"}
    limits = container.get("resources", {}).get("limits", {})
    parts["resources"] = {"limits": {kind: limits[kind] for kind in ("cpu", "memory") if kind in limits}}
    return copy.deepcopy(parts)


def _pod_parts(pod: PodBody, container: Object) -> Object:
    parts: Object = {field: value for field, value in pod["spec"].items() if field in _OF_POD}
    mounted = {each.get("name") for each in container["volumeMounts"]}
    parts["volumes"] = [each for each in pod["spec"].get("volumes", ()) if each.get("name") in mounted]
    affinity = {"nodeAffinity": pod["spec"].get("affinity", {}).get("nodeAffinity")}
    for kind in ("podAffinity", "podAntiAffinity"):
        affinity[kind] = (terms := _terms(pod, kind, of_itself=False)) and {REQUIRED: terms}
    parts["affinity"] = {kind: rule for kind, rule in affinity.items() if rule}
    return copy.deepcopy(parts)


def _terms(pod: PodBody, kind: str, *, of_itself: bool) -> list[Object]:
    """A daemon with a term about the engines would repel its own, or wait for it."""
    terms = pod["spec"].get("affinity", {}).get(kind, {}).get(REQUIRED, ())
    return [
        each for each in terms if selects(each.get("labelSelector"), pod["metadata"]["labels"]) == of_itself
    ]


def _deciding(asked: Asked, model: str) -> list[object]:
    """What may change the weights, or tie a replica to some of the pods."""
    mount = mount_of(Container(volumeMounts=asked.container["volumeMounts"]), model)
    volumes = [
        each
        for each in asked.pod["volumes"]
        if "persistentVolumeClaim" in each or (mount and mount.get("name") == each.get("name"))
    ]
    found: list[object] = [asked.model, asked.engine, asked.image, asked.gpus, asked.nodes, mount, volumes]
    if asked.engine in SERVERS:
        options = Options.parse(dialect := SERVERS[asked.engine].dialect, asked.args)
        flags = {each.flag for each in options.given if each.flag.startswith("--speculative")}
        found.append({flag: options.get(flag) for flag in (*dialect.shaping, *flags)})
        found.append(
            [each for each in asked.container["env"] if each["name"].startswith(dialect.name.upper())]
        )
    return found
