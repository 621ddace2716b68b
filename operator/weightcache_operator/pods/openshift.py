"""OpenShift refuses a pod whose users are outside its namespace's range, as our usual one is."""

import re

from weightcache_operator.api.core import PodBody, PodSpec
from weightcache_operator.api.names import KEEPER_CONTAINER, OUR_PREFIX, Object
from weightcache_operator.pods.parts import UNPRIVILEGED_UID, containers_of

_RANGE_ANNOTATION = "openshift.io/sa.scc.uid-range"
_ADMITTED_ANNOTATION = "openshift.io/scc"


def fit_engine_pod(pod: PodBody) -> None:
    """OpenShift has given the pod's own containers their user before a webhook sees it."""
    spec = pod["spec"]
    uids = (each.get("securityContext", {}).get("runAsUser") for each in (*spec["containers"], spec))
    if _ADMITTED_ANNOTATION in pod["metadata"]["annotations"] and (uid := next(filter(None, uids), None)):
        _run_ours_as(spec, uid)


def fit_daemon_pod(spec: PodSpec, namespace: Object) -> None:
    if first := re.match(r"\d+", namespace["metadata"].get("annotations", {}).get(_RANGE_ANNOTATION, "")):
        _run_ours_as(spec, int(first[0]))
        _replace(spec.get("securityContext", {}), int(first[0]))


def _run_ours_as(spec: PodSpec, uid: int) -> None:
    for container in containers_of(spec):
        if container["name"].startswith(OUR_PREFIX) or container["name"] == KEEPER_CONTAINER:
            _replace(container.get("securityContext", {}), uid)


def _replace(context: Object, uid: int) -> None:
    fields = ("runAsUser", "runAsGroup", "fsGroup")
    context |= {field: uid for field in fields if context.get(field) == UNPRIVILEGED_UID}
