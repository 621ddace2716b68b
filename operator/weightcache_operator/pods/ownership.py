"""Metadata that ties an object to its owner."""

from weightcache_operator.api.core import ObjectMeta
from weightcache_operator.api.names import API_VERSION, KIND, OWNER_LABEL, ROLE_LABEL, Object, ReadOnly
from weightcache_operator.api.types import WeightCache


def owned_metadata(cache: WeightCache, name: str, role: str) -> ObjectMeta:
    owner = cache.metadata
    reference = {"apiVersion": API_VERSION, "kind": KIND, "name": owner.name, "uid": owner.uid}
    return {
        "name": name,
        "namespace": owner.namespace,
        "labels": {ROLE_LABEL: role, OWNER_LABEL: owner.name},
        "ownerReferences": [{**reference, "controller": True}],
    }


def owned_by(pod: ReadOnly) -> Object:
    name, namespace, uid = (pod["metadata"][field] for field in ("name", "namespace", "uid"))
    return {"name": f"{name}-{uid[:8]}", "namespace": namespace, "ownerReferences": [reference_to(pod)]}


def reference_to(body: ReadOnly) -> Object:
    """For `ownerReferences`."""
    name, uid = body["metadata"]["name"], body["metadata"]["uid"]
    return {"apiVersion": body["apiVersion"], "kind": body["kind"], "name": name, "uid": uid}


def is_going(body: ReadOnly) -> bool:
    return "deletionTimestamp" in body["metadata"]


def ranked(name: str, node_rank: int) -> str:
    """What a follower has in place of its leader's pod or claim."""
    return f"{name}-node-{node_rank}" if node_rank else name


def controller_of(owned: ReadOnly) -> Object:
    references = owned["metadata"].get("ownerReferences", [])
    return next((reference for reference in references if reference.get("controller")), {})


def controller_uid(owned: ReadOnly) -> str | None:
    return controller_of(owned).get("uid")
