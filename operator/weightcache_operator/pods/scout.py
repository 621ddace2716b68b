"""A pod that asks for as much as a daemon and its engine together, and ends as soon as it has started.

Only the scheduler knows which node has room for both, and a node autoscaler heeds only pending pods.
"""

import copy
from itertools import product
from typing import Any, cast

from weightcache_operator.api import names
from weightcache_operator.api.asked import Asked
from weightcache_operator.api.core import PodBody, PodSpec
from weightcache_operator.api.names import Object, ReadOnly
from weightcache_operator.api.types import WeightCache
from weightcache_operator.pods import gpus
from weightcache_operator.pods.ownership import owned_metadata
from weightcache_operator.pods.parts import add_once, claim_of, picked, restricted
from weightcache_operator.pods.selectors import REQUIRED, selects, tolerates
from weightcache_operator.pods.sockets import VOLUME

# A mesh's proxy would keep it running, with its GPUs.
LONGEST_RUN_SECONDS = 120
_OF_DAEMON = (
    *("nodeSelector", "affinity", "tolerations", "topologySpreadConstraints", "securityContext"),
    *("runtimeClassName", "serviceAccountName", "automountServiceAccountToken", "imagePullSecrets"),
)


def scout_pod(
    cache: WeightCache, daemon: PodBody, engine: PodBody, operator_image: str, asked: Asked | None
) -> PodBody:
    uid, specs = daemon["metadata"]["uid"], (daemon["spec"], engine["spec"])
    spec = copy.deepcopy(picked(daemon["spec"], _OF_DAEMON))
    for term in spec.get("affinity", {}).get("podAntiAffinity", {}).get(REQUIRED, ()):
        all_but_the_daemon = {"key": names.GUARD_LABEL, "operator": "NotIn", "values": [uid]}
        term.get("labelSelector", {}).setdefault("matchExpressions", []).append(all_but_the_daemon)
    _add_constraints(spec, engine["spec"], engine["metadata"]["labels"])
    # These tie it to their nodes, though nothing mounts them.
    volumes = (at for each in specs for at in each.get("volumes", ()) if at["name"] != VOLUME)
    claims = {claim: each for each in volumes if (claim := claim_of(each))}
    spec["volumes"] = [{**each, "name": f"claim-{at}"} for at, each in enumerate(claims.values())]
    spec["containers"] = [
        {
            "name": f"{names.OUR_PREFIX}{at}",
            "image": operator_image,
            "command": ["true"],
            "resources": picked(resources, ("requests", "limits")),
            "securityContext": restricted(),
        }
        for at, resources in enumerate(resources for each in specs for resources in _lasting_resources(each))
    ]
    if gpus.claimed_by(daemon["spec"]):  # that claim is tied to the daemon's node
        template = gpus.template_name(cache, asked)
        gpus.use_claim(cast(PodSpec, spec), spec["containers"][:1], resourceClaimTemplateName=template)
    spec |= {"restartPolicy": "Never", "activeDeadlineSeconds": LONGEST_RUN_SECONDS}
    metadata = owned_metadata(cache, f"{cache.metadata.name}-scout", names.SCOUT_ROLE)
    metadata["annotations"] = {names.DAEMON_UID_ANNOTATION: uid}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": cast(PodSpec, spec)}


def _add_constraints(spec: Object, engine: ReadOnly, labels: dict[str, str]) -> None:
    """A daemon that follows no target lacks its engine's. The scout preempts only what the engine would."""
    spec |= picked(engine, ["priorityClassName"])
    own = {key: value for key, value in engine.get("nodeSelector", {}).items() if key != names.HOSTNAME_LABEL}
    spec["nodeSelector"] = spec.get("nodeSelector", {}) | own
    spec["tolerations"] = _tolerated_by_both(spec.get("tolerations", []), engine.get("tolerations", []))
    for kind, rules in engine.get("affinity", {}).items():
        required = rules.get(REQUIRED)
        if required and kind == "podAffinity":  # only a pod like the engine may be the first of its kind
            required = [each for each in required if not selects(each.get("labelSelector"), labels)]
        if required:
            ours = spec.setdefault("affinity", {}).setdefault(kind, {})
            before = ours.get(REQUIRED, required)
            ours[REQUIRED] = required if before == required else _both(before, required)


def _tolerated_by_both(first: list[Object], second: list[Object]) -> list[Object]:
    """An empty key or effect is a wildcard, so the other toleration's takes its place."""
    shared: list[Object] = []
    for wide, narrow in (*product(first, second), *product(second, first)):
        both = picked(wide, ("key", "effect")) | {field: value for field, value in narrow.items() if value}
        is_comparable = wide.get("operator") == "Exists" or both.get("operator", "Equal") == "Equal"
        if wide == narrow or (is_comparable and tolerates(wide, both)):
            add_once(shared, both)
    return shared


def _both(first: Any, second: Any) -> Any:
    """Every term about pods must hold, but only one about nodes."""
    if isinstance(first, list):
        return first + second
    pairs = product(first["nodeSelectorTerms"], second["nodeSelectorTerms"])
    terms = [{key: [*one.get(key, ()), *other.get(key, ())] for key in one | other} for one, other in pairs]
    return {"nodeSelectorTerms": terms}


def _lasting_resources(spec: ReadOnly) -> list[Object]:
    sidecars = (each for each in spec.get("initContainers", ()) if "restartPolicy" in each)
    of_containers = [each.get("resources", {}) for each in (*spec["containers"], *sidecars)]
    return [spec["resources"]] if spec.get("resources") else of_containers
