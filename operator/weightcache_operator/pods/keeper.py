"""What a keeper's container needs, whether it has one of its own or shares the engine's."""

from collections.abc import Iterable
from typing import cast

from weightcache.protocol.fingerprint import GCS_SCHEME, OCI_SCHEME, PVC_SCHEME, S3_SCHEME, STORE_SCHEMES
from weightcache.protocol.sockets import DOWNLOAD_DIR_VARIABLE
from weightcache_operator.api import names
from weightcache_operator.api.core import Container, EnvVar, PodSpec, Volume, VolumeMount
from weightcache_operator.api.names import ReadOnly
from weightcache_operator.api.spec import Spec
from weightcache_operator.api.template import Resources
from weightcache_operator.api.types import WeightCache
from weightcache_operator.pods import memory, parts, seeding, sockets
from weightcache_operator.pods.parts import UNPRIVILEGED_UID
from weightcache_operator.pods.serve import volume_paths

PROGRAM = ["python3", "-m", "weightcache_daemon"]
_DOWNLOADS_PATH = "/mnt/weightcache-downloads"
_KEYS_PATH = "/var/run/secrets/weightcache-store"
_GCS_KEY = "gcloud-application-credentials.json"
_CPU = "100m"


def status_address(ip: str) -> str:
    return f"[{ip}]:{names.STATUS_PORT}" if ":" in ip else f"{ip}:{names.STATUS_PORT}"


def uid_of(spec: Spec) -> int | None:
    """None for a target's own user, who can read its volumes."""
    context = spec.pod_template.security_context
    if context and context.run_as_user is not None:
        return context.run_as_user
    return None if spec.target_ref else UNPRIVILEGED_UID


def own_container(
    pod: PodSpec, cache: WeightCache, name: str, uid: int | None, like: Container | None = None
) -> Container:
    """For a keeper alone. The caller adds its command and puts it in the pod.

    `like` is an engine's, and fills in what the spec leaves out. With no `uid`, that includes the user.
    """
    like, given = like or {}, cache.spec.pod_template.resources or Resources()
    limits = like.get("resources", {}).get("limits", {}) | given.limits
    requests = {
        kind: memory.within(amount, limits.get(kind))
        for kind, amount in {"cpu": _CPU, "memory": memory.needed(cache.spec)}.items()
        if kind not in given.limits
    }
    container: Container = {
        **like,
        "name": name,
        "image": cache.spec.engine.image,
        "env": [],
        "volumeMounts": [],
        "resources": {"requests": requests | given.requests, "limits": limits},
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
    equip(pod, container, cache)
    parts.add_variables(container, *like.get("env", ()))
    taken = {each.get("mountPath") for each in container["volumeMounts"]}
    container["volumeMounts"] += [at for at in like.get("volumeMounts", ()) if at["mountPath"] not in taken]
    if uid is not None:
        container["securityContext"] = parts.restricted(uid)
        parts.give_home(pod, container)
    return container


def equip(pod: PodSpec, container: Container, cache: WeightCache) -> None:
    """Give a container the models, the credentials and the template's settings."""
    spec, template = cache.spec, cache.spec.pod_template
    _add_pull_secrets(pod, spec)
    parts.add_volumes(pod, *(cast(Volume, each.to_json()) for each in template.volumes))
    parts.add_mounts(container, *(cast(VolumeMount, each.to_json()) for each in template.volume_mounts))
    parts.add_variables(container, *(cast(EnvVar, each.to_json()) for each in template.env))
    parts.add_variables(container, *seeding.variables(cache))
    if secret := spec.hub.token_secret:
        parts.add_variables(container, EnvVar(name="HF_TOKEN", valueFrom={"secretKeyRef": secret.to_json()}))
    if spec.hub.download_claim:
        _mount_claim(pod, container, spec.hub.download_claim, _DOWNLOADS_PATH, read_only=False)
        parts.add_variables(container, EnvVar(name="HF_HUB_CACHE", value=_DOWNLOADS_PATH))
    if spec.has_model_in(*STORE_SCHEMES):
        _equip_for_stores(pod, container, spec)
    mount_models(pod, container, spec)


def _equip_for_stores(pod: PodSpec, container: Container, spec: Spec) -> None:
    """The kubelet reads the Secret, which the operator may not."""
    parts.add_variables(container, EnvVar(name=DOWNLOAD_DIR_VARIABLE, value=_DOWNLOADS_PATH))
    if not spec.hub.download_claim:
        parts.mount_volume(pod, container, Volume(name="weightcache-downloads", emptyDir={}), _DOWNLOADS_PATH)
    if (secret := spec.hub.store_secret) and spec.has_model_in(S3_SCHEME):
        container["envFrom"] = [*container.get("envFrom", ()), {"secretRef": {"name": secret}}]
    if secret and spec.has_model_in(GCS_SCHEME):
        source = {"secretName": secret, "items": [{"key": _GCS_KEY, "path": _GCS_KEY}]}
        parts.mount_volume(pod, container, Volume(name="weightcache-store", secret=source), _KEYS_PATH)
        key_file = EnvVar(name="GOOGLE_APPLICATION_CREDENTIALS", value=f"{_KEYS_PATH}/{_GCS_KEY}")
        parts.add_variables(container, key_file)


def mount_models(pod: PodSpec, container: Container, spec: Spec) -> None:
    for url, path in volume_paths(spec).items():
        if url.startswith(PVC_SCHEME):
            _mount_claim(pod, container, url.removeprefix(PVC_SCHEME), path, read_only=True)
            continue
        name, source = path.rpartition("/")[2], {"reference": url.removeprefix(OCI_SCHEME)}
        parts.add_volumes(pod, Volume(name=name, image=source))
        parts.add_mounts(container, VolumeMount(name=name, mountPath=path, readOnly=True))
        _add_pull_secrets(pod, spec)


def _add_pull_secrets(pod: PodSpec, spec: Spec) -> None:
    secrets = (each.to_json() for each in spec.pod_template.image_pull_secrets)
    parts.add_named(pod.setdefault("imagePullSecrets", []), *secrets)


def users_claims(volumes: Iterable[ReadOnly]) -> set[str]:
    return {claim for each in volumes if each["name"] != sockets.VOLUME and (claim := parts.claim_of(each))}


def _mount_claim(pod: PodSpec, container: Container, claim: str, path: str, *, read_only: bool) -> None:
    """A pod that names one claim in two volumes may never start, so one that is there is used."""
    volumes = pod.setdefault("volumes", [])
    volume = next((each for each in volumes if parts.claim_of(each) == claim), None)
    if volume is None:
        source = {"claimName": claim, "readOnly": read_only}
        volumes.append(volume := Volume(name=path.rpartition("/")[2], persistentVolumeClaim=source))
    parts.add_mounts(container, VolumeMount(name=volume["name"], mountPath=path, readOnly=read_only))
