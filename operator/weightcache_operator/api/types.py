"""The WeightCache resource. The CRD and the reference page are generated from these types."""

from datetime import datetime
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator
from pydantic.alias_generators import to_camel

PVC_SCHEME = "pvc://"
_MODEL_FORMS = r"^(hf://[^@ ]+(@[^ ]+)?|pvc://[a-z0-9]([-a-z0-9.]*[a-z0-9])?(/.*)?|/.+)$"
_FUNCTION_FORMS = r"^([A-Za-z_][A-Za-z0-9_.]*|/.+[.]py):[A-Za-z_][A-Za-z0-9_]*$"


def timestamp(utc: datetime) -> str:
    return utc.strftime("%Y-%m-%dT%H:%M:%SZ")


def _rules(*rules: tuple[str, str]) -> dict[str, Any]:
    return {"x-kubernetes-validations": [{"rule": rule, "message": message} for rule, message in rules]}


class Record(BaseModel):
    model_config = ConfigDict(
        frozen=True, alias_generator=to_camel, populate_by_name=True, use_attribute_docstrings=True
    )

    def to_json(self) -> dict[str, Any]:
        return self.model_dump(mode="json", by_alias=True, exclude_none=True)


class Engine(Record):
    name: Literal["auto", "safetensors", "transformers"] = "auto"
    """`transformers` caches a loaded model and `safetensors` the tensors as stored. `auto` is the first
    where it knows the model's config."""
    image: str = Field(min_length=1)
    """The image that the engine pods run. The daemon runs in it too, with `python3`."""


class Warmup(Record):
    function: str | None = Field(
        default=None,
        max_length=1024,
        json_schema_extra=_rules(
            (f"self.matches('{_FUNCTION_FORMS}')", "must be MODULE:FUNCTION or /PATH/FILE.py:FUNCTION")
        ),
    )
    """`MODULE:FUNCTION` or `/PATH/FILE.py:FUNCTION` in the image, to call on the weights. If it fails, the
    replica does not become ready."""
    max_tokens: int = Field(default=2048, ge=1, le=1 << 20)
    """The most tokens that engines put through the model at once. Kernels are tuned at steps up to it."""
    timeout_seconds: int = Field(default=1800, ge=1, le=86400)
    """The limit for tuning, again for the function, and again for the clean-up."""


def _also_false(schema: dict[str, Any]) -> None:
    """kubectl reads an unquoted Off as the boolean, so the field has no one type."""
    del schema["type"]
    schema["enum"].append(False)
    schema["x-kubernetes-preserve-unknown-fields"] = True


class Spec(Record):
    model_config = ConfigDict(
        json_schema_extra=_rules(
            ("self.transport != 'memfd' || self.gpus == 0", "transport memfd is host memory: set gpus to 0"),
            (
                "!(self.transport in ['vmm', 'ipc']) || self.gpus > 0",
                "transports vmm and ipc need a GPU: set gpus to 1",
            ),
        )
    )

    model: str = Field(
        max_length=1024,
        json_schema_extra=_rules(
            (
                f"self.matches('{_MODEL_FORMS}')",
                "must be hf://NAME[@REVISION], pvc://CLAIM/PATH or an absolute path in the image",
            )
        ),
    )
    """`hf://NAME[@REVISION]`, `pvc://CLAIM/PATH`, or an absolute path in the image."""
    engine: Engine
    """What loads the model."""
    replicas: int = Field(default=1, ge=0, le=256)
    """How many daemon pods hold a copy of the weights."""
    gpus: int = Field(default=1, ge=0, le=1)
    """GPUs for each replica. 0 keeps the weights in host memory."""
    transport: Literal["auto", "vmm", "ipc", "memfd"] = "auto"
    """How engines map the weights. `auto` is `vmm` with a GPU and `memfd` without. `ipc` puts daemon and
    engine pods in the node's IPC and PID namespaces."""
    placement: Literal["Pod"] = "Pod"
    """Where the daemon runs: in a pod of its own, which outlives engine pods."""
    autotune: Literal["Auto", "Required", "Off"] = Field(default="Auto", json_schema_extra=_also_false)
    """Whether to tune FlashInfer's kernels. `Auto` serves untuned where it cannot, and `Required` does not
    become ready."""
    warmup: Warmup = Warmup()
    """What runs between the load and `Ready`."""

    @field_validator("autotune", mode="before")
    @classmethod
    def _false_is_off(cls, given: object) -> object:
        return "Off" if given is False else given


class Condition(Record):
    type: str
    """Which condition this is."""
    status: Literal["True", "False", "Unknown"]
    """Whether it holds."""
    reason: str
    """Why, in one word."""
    message: str
    """Why, for people."""
    observed_generation: int
    """The generation of the spec that this describes."""
    last_transition_time: str = Field(json_schema_extra={"format": "date-time"})
    """When `status` last changed."""


class StageTime(Record):
    stage: str
    """Its name."""
    milliseconds: int
    """How long it took."""


class ReplicaStatus(Record):
    pod: str
    """The daemon pod."""
    node: str | None = None
    """Its node, once it is scheduled."""
    stage: str | None = None
    """Its keeper's stage, while that answers."""
    stage_times: list[StageTime] | None = None
    """The stages of its last load that have ended, in order."""
    engine: str | None = None
    """The engine that loaded the model."""
    transport: str | None = None
    """The transport in use."""
    revision: str | None = None
    """The commit of a hub model."""
    gpus: list[str] | None = None
    """The UUIDs of its GPUs."""
    engine_pods: int = 0
    """How many engine pods are bound to it."""


class Status(Record):
    observed_generation: int | None = None
    """The generation of the spec that this describes."""
    replicas: int = 0
    """How many daemon pods exist."""
    ready_replicas: int = 0
    """How many of them serve the current spec."""
    ready: str | None = None
    """Ready and wanted replicas, such as `1/2`."""
    size: str | None = None
    """The size of one replica's weights."""
    replica_statuses: list[ReplicaStatus] = []
    """One entry for each daemon pod."""
    conditions: list[Condition] = Field(
        default=[],
        json_schema_extra={"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["type"]},
    )
    """`Scheduled`, `WeightsLoaded`, `Autotuned`, `WorkspaceReleased`, `Ready` and `Degraded`."""


class Metadata(Record):
    name: str
    namespace: str
    uid: str
    generation: int
    resource_version: str
    deletion_timestamp: str | None = None


class WeightCache(Record):
    metadata: Metadata
    spec: Spec
    status: Status = Status()
