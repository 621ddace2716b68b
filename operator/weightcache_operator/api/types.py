"""The WeightCache resource. The CRD and the reference page are generated from these types."""

from weightcache_operator.api.asked import Asked
from weightcache_operator.api.names import Object
from weightcache_operator.api.records import Record
from weightcache_operator.api.spec import Spec
from weightcache_operator.api.status import Resolved, Status


class Metadata(Record):
    name: str
    namespace: str
    uid: str
    generation: int
    resource_version: str
    owner_references: list[Object] = []


class WeightCache(Record):
    metadata: Metadata
    spec: Spec
    status: Status = Status()

    def with_spec(self, spec: Spec) -> "WeightCache":
        return self.model_copy(update={"spec": spec})

    def completed_by(self, asked: Asked | None) -> "WeightCache":
        """As a replica runs it. Only the pods of a target ask for anything."""
        return self.with_spec(asked.completing(self.spec)) if asked else self

    @property
    def resolved(self) -> Resolved | None:
        """None while the status describes an earlier spec."""
        return self.status.resolved if self.status.observed_generation == self.metadata.generation else None
