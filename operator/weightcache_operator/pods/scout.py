"""A pod that asks for as much as a daemon and its engine together, and ends as soon as it has started.

Only the scheduler knows which node has room for both, and a node autoscaler heeds only pending pods.
"""

from typing import cast

from weightcache_operator.api import names
from weightcache_operator.api.core import Container, PodBody, PodSpec
from weightcache_operator.api.types import WeightCache
from weightcache_operator.pods.ownership import owned_metadata
from weightcache_operator.pods.parts import claim_of, picked, restricted
from weightcache_operator.pods.sockets import VOLUME

_OF_DAEMON = (
    *("nodeSelector", "affinity", "tolerations", "priorityClassName", "runtimeClassName"),
    *("serviceAccountName", "imagePullSecrets", "securityContext", "automountServiceAccountToken"),
)


def scout_pod(cache: WeightCache, daemon: PodBody, engine: PodBody, operator_image: str) -> PodBody:
    def stand_ins(kind: str, containers: list[Container]) -> list[Container]:
        return [
            {
                "name": f"{names.OUR_PREFIX}{kind}-{at}",
                "image": operator_image,
                "command": ["true"],
                "resources": picked(each.get("resources", {}), ("requests", "limits")),
                "securityContext": restricted(),
            }
            for at, each in enumerate(containers)
        ]

    specs = daemon["spec"], engine["spec"]
    early = [each for spec in specs for each in spec.get("initContainers", ())]
    lasting = [each for spec in specs for each in spec["containers"]]
    lasting += [each for each in early if "restartPolicy" in each]
    spec = picked(daemon["spec"], _OF_DAEMON) | {
        "restartPolicy": "Never",
        "initContainers": stand_ins("init", [each for each in early if "restartPolicy" not in each]),
        "containers": stand_ins("main", lasting),
        # They tie it to their nodes, though nothing mounts them.
        "volumes": [at for at in daemon["spec"]["volumes"] if claim_of(at) and at["name"] != VOLUME],
    }
    metadata = owned_metadata(cache, f"{cache.metadata.name}-scout", names.SCOUT_ROLE)
    metadata["annotations"] = {names.DAEMON_UID_ANNOTATION: daemon["metadata"]["uid"]}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": cast(PodSpec, spec)}
