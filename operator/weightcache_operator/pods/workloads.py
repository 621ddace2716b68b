"""The Deployment, StatefulSet or LeaderWorkerSet that makes a pod."""

import re
from collections.abc import Mapping

from weightcache_operator.api import names
from weightcache_operator.api.asked import digest_of
from weightcache_operator.api.names import Object, ReadOnly
from weightcache_operator.api.spec import Workload
from weightcache_operator.pods.ownership import controller_of, reference_to

_REVISION_LABELS = (names.SET_REVISION_LABEL, "pod-template-hash", "controller-revision-hash")
_LONGEST_NAME = 63
_LONGEST_WORKLOAD = 253


def workload_of(pod: ReadOnly) -> Workload | None:
    labels, owner = pod["metadata"]["labels"], controller_of(pod)
    if name := labels.get(names.SET_LABEL):
        return _named("LeaderWorkerSet", name)
    if owner.get("apiVersion") != "apps/v1":
        return None
    if owner["kind"] == "ReplicaSet" and (revision := labels.get("pod-template-hash")):
        return _named("Deployment", owner["name"].removesuffix(f"-{revision}"))
    return _named("StatefulSet", owner["name"]) if owner["kind"] == "StatefulSet" else None


def _named(kind: str, name: str) -> Workload | None:
    """The pod's author can write any name, and it goes into the path of a request."""
    is_name = len(name) <= _LONGEST_WORKLOAD and re.fullmatch(names.NAME_FORM, name)
    return Workload.model_validate({"kind": kind, "name": name}) if is_name else None


def revision_of(pod: ReadOnly) -> str | None:
    return next(filter(None, map(pod["metadata"]["labels"].get, _REVISION_LABELS)), None)


def cache_named_by(labels: Mapping[str, str]) -> str | None:
    return labels.get(names.OWNER_LABEL) or labels.get(names.CACHE_LABEL)


def auto_name(workload: Workload) -> str:
    """With the kind, since a cache that its user wrote often has the workload's own name."""
    name = f"{workload.name}-{workload.kind.lower()}"
    return name if len(name) <= _LONGEST_NAME else f"{name[:46].rstrip('.-')}-{digest_of(name)}"


def auto_cache(workload: Workload, body: ReadOnly, as_sidecar: bool) -> Object:
    owner = reference_to(body) | {"controller": True}
    metadata = {"name": auto_name(workload), "namespace": body["metadata"]["namespace"]}
    return {
        "apiVersion": names.API_VERSION,
        "kind": names.KIND,
        "metadata": {**metadata, "ownerReferences": [owner]},
        "spec": {"targetRef": workload.to_json(), "placement": "Sidecar" if as_sidecar else "Pod"},
    }


def uses_cache(workload: Workload, body: ReadOnly, cache_name: str) -> bool:
    templates = _templates(body).values()
    labels = {each.get("metadata", {}).get("labels", {}).get(names.CACHE_LABEL) for each in templates}
    return cache_name in labels or (names.AUTO_CACHE in labels and cache_name == auto_name(workload))


def restart_marks(body: ReadOnly) -> set[str | None]:
    templates = _templates(body).values()
    return {
        each.get("metadata", {}).get("annotations", {}).get(names.RESTART_ANNOTATION) for each in templates
    }


def restart_patch(body: ReadOnly, mark: str) -> Object:
    """As `kubectl rollout restart` does."""
    marked = {
        name: {"metadata": {"annotations": {names.RESTART_ANNOTATION: mark}}} for name in _templates(body)
    }
    return {"spec": marked if "template" in marked else {"leaderWorkerTemplate": marked}}


def _templates(body: ReadOnly) -> Object:
    holder = body["spec"].get("leaderWorkerTemplate", body["spec"])
    return {
        name: holder[name] for name in ("template", "leaderTemplate", "workerTemplate") if holder.get(name)
    }
