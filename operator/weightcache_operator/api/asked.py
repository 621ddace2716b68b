"""What a pod of a cache's target asks of its replica. Admission reads it off the pod as it was written."""

import hashlib
import json
from functools import cached_property

from weightcache_operator.api.names import Object
from weightcache_operator.api.records import Record
from weightcache_operator.api.spec import Access, EngineName, Spec

# It travels in the pod's environment, which unlike an annotation cannot be changed after admission.
ASKED_VARIABLE = "WEIGHTCACHE_ASKED"


def digest_of(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


class Asked(Record):
    # Pods that agree in this can use one another's replicas.
    weights: str = ""
    # These two are empty where the spec gives them.
    model: str = ""
    image: str = ""
    engine: EngineName = "auto"
    args: list[str] = []
    gpus: int = 0
    # From the pod's own claim for those GPUs, with its selectors, constraints and config.
    devices: Object = {}
    nodes: int = 1
    # What the daemon's pod and container have in common with the engine's.
    pod: Object = {}
    container: Object = {}
    # The topology keys over which the engines repel each other.
    apart: list[str] = []
    # How they must be spread, less the selectors.
    spread: list[Object] = []

    @cached_property
    def digest(self) -> str:
        return digest_of(self.model_dump(exclude_defaults=True))

    def with_image(self, image: str) -> "Asked":
        return self.model_copy(update={"image": self.image and image})

    def completing(self, spec: Spec) -> Spec:
        given = spec.engine
        engine = {
            "name": self.engine if given.name == "auto" else given.name,
            "image": given.image or self.image,
            "args": [*self.args, *given.args],  # the later wins
        }
        whole = {"model": spec.model or self.model, "gpus": self.gpus, "nodes": self.nodes}
        if self.devices and spec.gpu_access == "Auto":
            whole["gpu_access"] = Access.DRA.value
        return spec.model_copy(update={**whole, "engine": given.model_copy(update=engine)})
