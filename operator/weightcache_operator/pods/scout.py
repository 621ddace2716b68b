"""A pod that asks for as much as a daemon and its engine together, and ends as soon as it has started.

Only the scheduler knows which node has room for both, and a node autoscaler heeds only pending pods.
"""

import copy
from typing import cast

from weightcache_operator.api import names
from weightcache_operator.api.core import PodBody, PodSpec
from weightcache_operator.api.names import Object, ReadOnly
from weightcache_operator.api.types import WeightCache
from weightcache_operator.pods.ownership import owned_metadata
from weightcache_operator.pods.parts import claim_of, picked, restricted
from weightcache_operator.pods.selectors import REQUIRED
from weightcache_operator.pods.sockets import VOLUME

# A mesh's proxy would keep it running, with its GPUs.
LONGEST_RUN_SECONDS = 120
_OF_DAEMON = (
    *("nodeSelector", "affinity", "tolerations", "topologySpreadConstraints", "priorityClassName"),
    *("runtimeClassName", "serviceAccountName", "automountServiceAccountToken", "imagePullSecrets"),
    "securityContext",
)


def scout_pod(cache: WeightCache, daemon: PodBody, engine: PodBody, operator_image: str) -> PodBody:
    uid, specs = daemon["metadata"]["uid"], (daemon["spec"], engine["spec"])
    spec = copy.deepcopy(picked(daemon["spec"], _OF_DAEMON))
    for term in spec.get("affinity", {}).get("podAntiAffinity", {}).get(REQUIRED, ()):
        all_but_the_daemon = {"key": names.GUARD_LABEL, "operator": "NotIn", "values": [uid]}
        term.get("labelSelector", {}).setdefault("matchExpressions", []).append(all_but_the_daemon)
    # These tie it to their nodes, though nothing mounts them.
    claims = {at["name"]: at for each in specs for at in each.get("volumes", ()) if claim_of(at)}
    spec["volumes"] = [each for name, each in claims.items() if name != VOLUME]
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
    spec |= {"restartPolicy": "Never", "activeDeadlineSeconds": LONGEST_RUN_SECONDS}
    metadata = owned_metadata(cache, f"{cache.metadata.name}-scout", names.SCOUT_ROLE)
    metadata["annotations"] = {names.DAEMON_UID_ANNOTATION: uid}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": cast(PodSpec, spec)}


def _lasting_resources(spec: ReadOnly) -> list[Object]:
    sidecars = (each for each in spec.get("initContainers", ()) if "restartPolicy" in each)
    of_containers = [each.get("resources", {}) for each in (*spec["containers"], *sidecars)]
    return [spec["resources"]] if spec.get("resources") else of_containers
