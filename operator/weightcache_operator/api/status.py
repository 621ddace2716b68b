"""What the operator reports."""

from typing import Literal

from pydantic import Field

from weightcache_operator.api.records import Record, keyed_by
from weightcache_operator.api.spec import Workload

LISTED_ENGINES = 32
LISTED_FAILURES = 8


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


class ComponentStatus(Record):
    name: str
    """`model` for `spec.model`."""
    tier: str | None = None
    """`GPU` or `Host`."""
    parked: bool = False
    """Whether it waits in host memory for an attach."""


class Placement(Record):
    reason: str
    """`Promoted`, `NoRoom`, `ProbeOutOfMemory`, `RolledBack` or `Skipped`."""
    message: str
    """What moved, or why nothing did."""
    capacity_bytes: int | None = None
    """The memory that it may use on the fullest GPU."""
    reserve_bytes: int | None = None
    """How much of that must stay free."""
    estimated_bytes: int | None = None
    """The peak that is expected at the workload, with the weights."""
    measured_bytes: int | None = None
    """The peak of the warm-up that proved the placement."""


class ReplicaStatus(Record):
    pod: str
    """The daemon pod, or with `Sidecar` placement the engine pod."""
    up_to_date: bool = False
    """Whether it runs the current spec and is not going, so that it can take new engines."""
    node: str | None = None
    """Its node, once it is scheduled."""
    followers: list[str] | None = None
    """With `spec.nodes`, its other daemon pods. The other fields describe the first."""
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
    digest: str | None = None
    """Of the model's checkpoint."""
    bytes: int | None = None
    """All that it holds, of every component and generation, on GPUs and in host memory."""
    components: list[ComponentStatus] | None = None
    """Where each lives, once it is loaded."""
    placement: Placement | None = None
    """The decision on the `Auto` components, once it is taken."""
    gpus: list[str] | None = None
    """The UUIDs of its GPUs."""
    resource_claim: str | None = None
    """The ResourceClaim that it shares with its engines."""
    engine_pods: int = 0
    """How many engine pods are bound to it."""
    engines: list[str] | None = None
    """The names of the first 32."""
    engine_restarts: dict[str, int] | None = None
    """By cause, how often vLLM has restarted inside a container since this keeper started."""
    idle_since: str | None = Field(default=None, json_schema_extra={"format": "date-time"})
    """When its last engine went, if none is waiting for it."""
    templates: list[str] | None = None
    """Digests of the last pod templates that were ready on it. Only they may use it once it is outdated."""
    awaited: bool | None = None
    """Whether a pod is being made again, to name its ResourceClaim."""


class EngineFailure(Record):
    pod: str
    """One of the pods that fail in this way."""
    workload: Workload | None = None
    """What made it."""
    reason: str
    """Why, in one word."""
    message: str
    """Why, for people."""


class Resolved(Record):
    placement: str
    """Where the daemons run."""
    model: str | None = None
    """The spec's model, or that of the target's newest pod."""
    image: str | None = None
    """The daemons' image, while all agree."""
    gpu_access: str | None = None
    """How daemon and engine get the same GPUs."""
    gpu_naming: str | None = None
    """With `DevicePlugin`, how the container runtime is told an engine's GPUs. `UUID`, for the plain plugin,
    and `CDI`, the GPU Operator's default, put their names in `NVIDIA_VISIBLE_DEVICES`. `NRI`, for its NRI
    plugin, puts them in the pod's annotations."""
    gpu_runtime_class: str | None = None
    """With `CDI`, the runtime class of engine pods that name none."""
    engines_per_replica: int | None = None
    """Absent where there is no limit."""
    engine: str | None = None
    """The engine that loads the model, once a replica has said."""
    transport: str | None = None
    """The transport, once a replica has said."""
    revision: str | None = None
    """The commit of a hub model, while all replicas agree."""
    dtype: str | None = None
    """The dtype that vLLM or SGLang has come to, once a replica has loaded."""
    python_path: str | None = None
    """The `PYTHONPATH` of `spec.engine.image`, once a daemon pod has said and while all agree."""
    python_version: str | None = None
    """Likewise, the version of its `python3`."""
    image_volumes: bool | None = None
    """Whether image volumes have passed their trial beside every daemon pod that has had one."""


class Replacing(Record):
    pod: str
    """The pod whose turn it was."""
    newer_than: str = Field(json_schema_extra={"format": "date-time"})
    """When the newest pod had been made."""


class HostMemory(Record):
    bytes: int
    """The most that one replica's weights may take, in the host tier or parked."""
    request: str
    """The least memory request that covers those, the keeper and, unless you gave a figure, the builders."""
    spec_hash: str
    """Of the spec that this holds for."""


class Status(Record):
    observed_generation: int | None = None
    """The generation of the spec that this describes."""
    resolved: Resolved | None = None
    """The current spec, with each automatic choice made."""
    replicas: int = 0
    """How many replicas exist."""
    ready_replicas: int = 0
    """How many of them serve the current spec."""
    wanted_replicas: int = 0
    """How many should. A rollout or a drain can raise that above `spec.replicas`."""
    replacing: Replacing | None = None
    """Only in a status that release 0.1.0 wrote."""
    selector: str | None = None
    """The labels of the replicas' pods, for the scale subresource."""
    ready: str | None = None
    """Ready and wanted replicas, such as `1/2`."""
    ready_engines: int = 0
    """How many engine pods are ready."""
    engines: str | None = None
    """Ready and existing engine pods, such as `1/2`."""
    reason: str | None = None
    """`Ready` if all is well, and otherwise the reason that matters most."""
    failing_engines: list[EngineFailure] | None = Field(default=None, max_length=LISTED_FAILURES)
    """Up to 8 ways in which engine pods fail or cannot be placed. Each is also an Event on the workload."""
    size: str | None = None
    """The size of one replica's weights."""
    host_memory: HostMemory | None = None
    """With tiers or parking, once a replica has said."""
    waiting_engines: int = 0
    """How many engine pods are not bound yet."""
    replica_statuses: list[ReplicaStatus] = []
    """One entry for each replica."""
    conditions: list[Condition] = Field(default=[], json_schema_extra=keyed_by("type"))
    """`Scheduled`: the replicas have nodes. `WeightsLoaded`: the weights are in memory. `Autotuned`:
    FlashInfer's kernels are tuned. `WorkspaceReleased`: all GPU memory but the weights has been freed.
    `Ready`: engines can attach. `UpToDate`: no replica runs an earlier spec. Each of those is true only if it
    holds for every replica. `Degraded`: a replica or an engine pod is failing or cannot be placed, or only
    some replicas serve. An unschedulable daemon pod that no engine waits for does not count, so watch `Ready`
    too. `MemoryReserved`, with tiers or parking: the daemon pod's request covers the weights on the host."""
