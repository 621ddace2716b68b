"""What a daemon pod copies from a pod of its cache's target, to have the same files, rights and nodes."""

import copy
from collections.abc import Iterable

from weightcache_operator.api.core import Container, PodBody, VolumeMount
from weightcache_operator.api.names import HOSTNAME_LABEL, ROLE_LABEL, Object
from weightcache_operator.pods.parts import host_resources, picked
from weightcache_operator.pods.selectors import REQUIRED, selects

_OF_POD = (
    *("nodeSelector", "tolerations", "priorityClassName", "runtimeClassName", "serviceAccountName"),
    *("imagePullSecrets", "securityContext", "hostAliases", "dnsPolicy", "dnsConfig"),
)
_OF_CONTAINER = ("envFrom", "imagePullPolicy", "workingDir")
_OF_INIT_CONTAINER = ("name", "image", "command", "args", "restartPolicy")
_OF_SPREAD = (
    "maxSkew",
    "minDomains",
    "topologyKey",
    "whenUnsatisfiable",
    "nodeAffinityPolicy",
    "nodeTaintsPolicy",
)
_TOKEN_PATH = "/var/run/secrets/kubernetes.io/serviceaccount"


def of_container(container: Container) -> Object:
    parts = picked(container, _OF_CONTAINER)
    parts["env"] = [
        each
        for each in container.get("env", ())
        if not each["name"].startswith("WEIGHTCACHE_") and "resourceFieldRef" not in each.get("valueFrom", {})
    ]
    mounts = container.get("volumeMounts", ())
    parts["volumeMounts"] = [each for each in mounts if each.get("mountPath") != _TOKEN_PATH]
    context = container.get("securityContext", {})
    parts["securityContext"] = {field: value for field, value in context.items() if field != "privileged"}
    parts["resources"] = host_resources(container)
    return copy.deepcopy(parts)


def of_pod(pod: PodBody, engine: Container) -> Object:
    """With the init containers that fill the engine's volumes, as by downloading its model."""
    spec, mounts = pod["spec"], of_container(engine)["volumeMounts"]
    parts = picked(spec, _OF_POD)
    parts["initContainers"] = [
        of_container(each) | picked(each, _OF_INIT_CONTAINER)
        for each in writers(spec.get("initContainers", []), mounts)
    ]
    mounts += [mount for each in parts["initContainers"] for mount in each["volumeMounts"]]
    mounted = {each.get("name") for each in mounts}
    parts["volumes"] = [each for each in spec.get("volumes", ()) if each.get("name") in mounted]
    repelling = [*_terms(pod, "podAntiAffinity", of_itself=False), *map(_of_unwired, _own_repulsions(pod))]
    affinity = {
        "nodeAffinity": spec.get("affinity", {}).get("nodeAffinity"),
        # A daemon that was drawn to the engines would wait for its own.
        "podAffinity": (terms := _terms(pod, "podAffinity", of_itself=False)) and {REQUIRED: terms},
        "podAntiAffinity": repelling and {REQUIRED: repelling},
    }
    parts["affinity"] = {kind: rule for kind, rule in affinity.items() if rule}
    return copy.deepcopy(parts)


def writers(containers: list[Container], mounts: Iterable[VolumeMount]) -> list[Container]:
    volumes = {each.get("name") for each in mounts}
    return [
        each
        for each in containers
        if any(at.get("name") in volumes and not at.get("readOnly") for at in each.get("volumeMounts", ()))
    ]


def apart(pod: PodBody) -> list[str]:
    return [each["topologyKey"] for each in _own_repulsions(pod)]


def spread(pod: PodBody) -> list[Object]:
    return [
        {field: each[field] for field in _OF_SPREAD if field in each}
        for each in pod["spec"].get("topologySpreadConstraints", ())
        # Every daemon has that one already, and a pod may not have it twice.
        if (each.get("topologyKey"), each.get("whenUnsatisfiable")) != (HOSTNAME_LABEL, "ScheduleAnyway")
    ]


def _own_repulsions(pod: PodBody) -> list[Object]:
    return _terms(pod, "podAntiAffinity", of_itself=True)


def _of_unwired(term: Object) -> Object:
    """A daemon must avoid the pods from before the label, and must not repel its own engine."""
    selector = term["labelSelector"]
    rules = [*selector.get("matchExpressions", ()), {"key": ROLE_LABEL, "operator": "DoesNotExist"}]
    return {"topologyKey": term["topologyKey"], "labelSelector": selector | {"matchExpressions": rules}}


def _terms(pod: PodBody, kind: str, *, of_itself: bool) -> list[Object]:
    terms, labels = pod["spec"].get("affinity", {}).get(kind, {}).get(REQUIRED, ()), pod["metadata"]["labels"]
    return [each for each in terms if selects(each.get("labelSelector"), labels) == of_itself]
