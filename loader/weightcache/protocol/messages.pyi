# Written by `make generate`. Do not edit.
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper


class ShardKey(_message.Message):
    __slots__ = ("generation", "component", "rank")
    GENERATION_FIELD_NUMBER: _ClassVar[int]
    COMPONENT_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    generation: str
    component: str
    rank: int
    def __init__(self, generation: _Optional[str] = ..., component: _Optional[str] = ..., rank: _Optional[int] = ...) -> None: ...

class Manifest(_message.Message):
    __slots__ = ("version", "key", "fingerprint", "transport", "device", "segments", "tensors", "engine_data", "preparation", "runs_on")
    class EngineDataEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    VERSION_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    TRANSPORT_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    SEGMENTS_FIELD_NUMBER: _ClassVar[int]
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    ENGINE_DATA_FIELD_NUMBER: _ClassVar[int]
    PREPARATION_FIELD_NUMBER: _ClassVar[int]
    RUNS_ON_FIELD_NUMBER: _ClassVar[int]
    version: int
    key: ShardKey
    fingerprint: Fingerprint
    transport: str
    device: str
    segments: _containers.RepeatedCompositeFieldContainer[Segment]
    tensors: _containers.RepeatedCompositeFieldContainer[TensorView]
    engine_data: _containers.ScalarMap[str, str]
    preparation: Preparation
    runs_on: str
    def __init__(self, version: _Optional[int] = ..., key: _Optional[_Union[ShardKey, _Mapping]] = ..., fingerprint: _Optional[_Union[Fingerprint, _Mapping]] = ..., transport: _Optional[str] = ..., device: _Optional[str] = ..., segments: _Optional[_Iterable[_Union[Segment, _Mapping]]] = ..., tensors: _Optional[_Iterable[_Union[TensorView, _Mapping]]] = ..., engine_data: _Optional[_Mapping[str, str]] = ..., preparation: _Optional[_Union[Preparation, _Mapping]] = ..., runs_on: _Optional[str] = ...) -> None: ...

class Preparation(_message.Message):
    __slots__ = ("recipe", "cache_dir", "tuning", "clean_up", "placement")
    RECIPE_FIELD_NUMBER: _ClassVar[int]
    CACHE_DIR_FIELD_NUMBER: _ClassVar[int]
    TUNING_FIELD_NUMBER: _ClassVar[int]
    CLEAN_UP_FIELD_NUMBER: _ClassVar[int]
    PLACEMENT_FIELD_NUMBER: _ClassVar[int]
    recipe: str
    cache_dir: bytes
    tuning: Tuning
    clean_up: CleanUp
    placement: Placement
    def __init__(self, recipe: _Optional[str] = ..., cache_dir: _Optional[bytes] = ..., tuning: _Optional[_Union[Tuning, _Mapping]] = ..., clean_up: _Optional[_Union[CleanUp, _Mapping]] = ..., placement: _Optional[_Union[Placement, _Mapping]] = ...) -> None: ...

class Placement(_message.Message):
    __slots__ = ("reason", "message", "tiers", "capacity_bytes", "reserve_bytes", "estimated_bytes", "measured_bytes")
    class TiersEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    REASON_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    TIERS_FIELD_NUMBER: _ClassVar[int]
    CAPACITY_BYTES_FIELD_NUMBER: _ClassVar[int]
    RESERVE_BYTES_FIELD_NUMBER: _ClassVar[int]
    ESTIMATED_BYTES_FIELD_NUMBER: _ClassVar[int]
    MEASURED_BYTES_FIELD_NUMBER: _ClassVar[int]
    reason: str
    message: str
    tiers: _containers.ScalarMap[str, str]
    capacity_bytes: int
    reserve_bytes: int
    estimated_bytes: int
    measured_bytes: int
    def __init__(self, reason: _Optional[str] = ..., message: _Optional[str] = ..., tiers: _Optional[_Mapping[str, str]] = ..., capacity_bytes: _Optional[int] = ..., reserve_bytes: _Optional[int] = ..., estimated_bytes: _Optional[int] = ..., measured_bytes: _Optional[int] = ...) -> None: ...

class Tuning(_message.Message):
    __slots__ = ("verdict", "environment", "tables", "token_counts", "entries", "profiled")
    class EnvironmentEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    VERDICT_FIELD_NUMBER: _ClassVar[int]
    ENVIRONMENT_FIELD_NUMBER: _ClassVar[int]
    TABLES_FIELD_NUMBER: _ClassVar[int]
    TOKEN_COUNTS_FIELD_NUMBER: _ClassVar[int]
    ENTRIES_FIELD_NUMBER: _ClassVar[int]
    PROFILED_FIELD_NUMBER: _ClassVar[int]
    verdict: Condition
    environment: _containers.ScalarMap[str, str]
    tables: _containers.RepeatedScalarFieldContainer[str]
    token_counts: _containers.RepeatedScalarFieldContainer[int]
    entries: int
    profiled: int
    def __init__(self, verdict: _Optional[_Union[Condition, _Mapping]] = ..., environment: _Optional[_Mapping[str, str]] = ..., tables: _Optional[_Iterable[str]] = ..., token_counts: _Optional[_Iterable[int]] = ..., entries: _Optional[int] = ..., profiled: _Optional[int] = ...) -> None: ...

class CleanUp(_message.Message):
    __slots__ = ("verdict", "before_bytes", "after_bytes", "device_before_bytes", "device_after_bytes")
    VERDICT_FIELD_NUMBER: _ClassVar[int]
    BEFORE_BYTES_FIELD_NUMBER: _ClassVar[int]
    AFTER_BYTES_FIELD_NUMBER: _ClassVar[int]
    DEVICE_BEFORE_BYTES_FIELD_NUMBER: _ClassVar[int]
    DEVICE_AFTER_BYTES_FIELD_NUMBER: _ClassVar[int]
    verdict: Condition
    before_bytes: int
    after_bytes: int
    device_before_bytes: int
    device_after_bytes: int
    def __init__(self, verdict: _Optional[_Union[Condition, _Mapping]] = ..., before_bytes: _Optional[int] = ..., after_bytes: _Optional[int] = ..., device_before_bytes: _Optional[int] = ..., device_after_bytes: _Optional[int] = ...) -> None: ...

class TableRequest(_message.Message):
    __slots__ = ("environment", "table")
    class EnvironmentEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    ENVIRONMENT_FIELD_NUMBER: _ClassVar[int]
    TABLE_FIELD_NUMBER: _ClassVar[int]
    environment: _containers.ScalarMap[str, str]
    table: str
    def __init__(self, environment: _Optional[_Mapping[str, str]] = ..., table: _Optional[str] = ...) -> None: ...

class TableReply(_message.Message):
    __slots__ = ("environment", "content")
    class EnvironmentEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    ENVIRONMENT_FIELD_NUMBER: _ClassVar[int]
    CONTENT_FIELD_NUMBER: _ClassVar[int]
    environment: _containers.ScalarMap[str, str]
    content: bytes
    def __init__(self, environment: _Optional[_Mapping[str, str]] = ..., content: _Optional[bytes] = ...) -> None: ...

class Segment(_message.Message):
    __slots__ = ("size", "digest")
    SIZE_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    size: int
    digest: str
    def __init__(self, size: _Optional[int] = ..., digest: _Optional[str] = ...) -> None: ...

class TensorView(_message.Message):
    __slots__ = ("name", "dtype", "shape", "strides", "segment", "offset", "writable", "storage_start", "storage_end")
    NAME_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    STRIDES_FIELD_NUMBER: _ClassVar[int]
    SEGMENT_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    WRITABLE_FIELD_NUMBER: _ClassVar[int]
    STORAGE_START_FIELD_NUMBER: _ClassVar[int]
    STORAGE_END_FIELD_NUMBER: _ClassVar[int]
    name: str
    dtype: str
    shape: _containers.RepeatedScalarFieldContainer[int]
    strides: _containers.RepeatedScalarFieldContainer[int]
    segment: int
    offset: int
    writable: bool
    storage_start: int
    storage_end: int
    def __init__(self, name: _Optional[str] = ..., dtype: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ..., strides: _Optional[_Iterable[int]] = ..., segment: _Optional[int] = ..., offset: _Optional[int] = ..., writable: _Optional[bool] = ..., storage_start: _Optional[int] = ..., storage_end: _Optional[int] = ...) -> None: ...

class Fingerprint(_message.Message):
    __slots__ = ("source", "traits")
    class TraitsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    TRAITS_FIELD_NUMBER: _ClassVar[int]
    source: Source
    traits: _containers.ScalarMap[str, str]
    def __init__(self, source: _Optional[_Union[Source, _Mapping]] = ..., traits: _Optional[_Mapping[str, str]] = ...) -> None: ...

class Source(_message.Message):
    __slots__ = ("names", "revisions", "path", "files", "stamp", "checksums", "companions", "recipe", "stored_bytes", "every_file", "subfolder", "variant", "pickled", "edited", "patterns")
    NAMES_FIELD_NUMBER: _ClassVar[int]
    REVISIONS_FIELD_NUMBER: _ClassVar[int]
    PATH_FIELD_NUMBER: _ClassVar[int]
    FILES_FIELD_NUMBER: _ClassVar[int]
    STAMP_FIELD_NUMBER: _ClassVar[int]
    CHECKSUMS_FIELD_NUMBER: _ClassVar[int]
    COMPANIONS_FIELD_NUMBER: _ClassVar[int]
    RECIPE_FIELD_NUMBER: _ClassVar[int]
    STORED_BYTES_FIELD_NUMBER: _ClassVar[int]
    EVERY_FILE_FIELD_NUMBER: _ClassVar[int]
    SUBFOLDER_FIELD_NUMBER: _ClassVar[int]
    VARIANT_FIELD_NUMBER: _ClassVar[int]
    PICKLED_FIELD_NUMBER: _ClassVar[int]
    EDITED_FIELD_NUMBER: _ClassVar[int]
    PATTERNS_FIELD_NUMBER: _ClassVar[int]
    names: _containers.RepeatedScalarFieldContainer[str]
    revisions: _containers.RepeatedScalarFieldContainer[str]
    path: bytes
    files: _containers.RepeatedCompositeFieldContainer[FileStamp]
    stamp: str
    checksums: _containers.RepeatedScalarFieldContainer[str]
    companions: str
    recipe: str
    stored_bytes: int
    every_file: bool
    subfolder: str
    variant: str
    pickled: bool
    edited: bool
    patterns: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, names: _Optional[_Iterable[str]] = ..., revisions: _Optional[_Iterable[str]] = ..., path: _Optional[bytes] = ..., files: _Optional[_Iterable[_Union[FileStamp, _Mapping]]] = ..., stamp: _Optional[str] = ..., checksums: _Optional[_Iterable[str]] = ..., companions: _Optional[str] = ..., recipe: _Optional[str] = ..., stored_bytes: _Optional[int] = ..., every_file: _Optional[bool] = ..., subfolder: _Optional[str] = ..., variant: _Optional[str] = ..., pickled: _Optional[bool] = ..., edited: _Optional[bool] = ..., patterns: _Optional[_Iterable[str]] = ...) -> None: ...

class FileStamp(_message.Message):
    __slots__ = ("name", "size", "modified_ns", "inode", "changed_ns", "target")
    NAME_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    MODIFIED_NS_FIELD_NUMBER: _ClassVar[int]
    INODE_FIELD_NUMBER: _ClassVar[int]
    CHANGED_NS_FIELD_NUMBER: _ClassVar[int]
    TARGET_FIELD_NUMBER: _ClassVar[int]
    name: bytes
    size: int
    modified_ns: int
    inode: int
    changed_ns: int
    target: bytes
    def __init__(self, name: _Optional[bytes] = ..., size: _Optional[int] = ..., modified_ns: _Optional[int] = ..., inode: _Optional[int] = ..., changed_ns: _Optional[int] = ..., target: _Optional[bytes] = ...) -> None: ...

class ManifestRequest(_message.Message):
    __slots__ = ("ticket",)
    TICKET_FIELD_NUMBER: _ClassVar[int]
    ticket: str
    def __init__(self, ticket: _Optional[str] = ...) -> None: ...

class ManifestReply(_message.Message):
    __slots__ = ("manifest", "ipc_handles", "copies")
    MANIFEST_FIELD_NUMBER: _ClassVar[int]
    IPC_HANDLES_FIELD_NUMBER: _ClassVar[int]
    COPIES_FIELD_NUMBER: _ClassVar[int]
    manifest: Manifest
    ipc_handles: _containers.RepeatedScalarFieldContainer[bytes]
    copies: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, manifest: _Optional[_Union[Manifest, _Mapping]] = ..., ipc_handles: _Optional[_Iterable[bytes]] = ..., copies: _Optional[_Iterable[str]] = ...) -> None: ...

class NamespacesRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Namespaces(_message.Message):
    __slots__ = ("ipc", "pid")
    IPC_FIELD_NUMBER: _ClassVar[int]
    PID_FIELD_NUMBER: _ClassVar[int]
    ipc: str
    pid: str
    def __init__(self, ipc: _Optional[str] = ..., pid: _Optional[str] = ...) -> None: ...

class MeetRequest(_message.Message):
    __slots__ = ("node_rank", "attempt", "round", "key", "loaded", "steps")
    NODE_RANK_FIELD_NUMBER: _ClassVar[int]
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    ROUND_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    LOADED_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    node_rank: int
    attempt: str
    round: str
    key: str
    loaded: bool
    steps: int
    def __init__(self, node_rank: _Optional[int] = ..., attempt: _Optional[str] = ..., round: _Optional[str] = ..., key: _Optional[str] = ..., loaded: _Optional[bool] = ..., steps: _Optional[int] = ...) -> None: ...

class MeetReply(_message.Message):
    __slots__ = ("round", "loaded", "refusal", "steps")
    ROUND_FIELD_NUMBER: _ClassVar[int]
    LOADED_FIELD_NUMBER: _ClassVar[int]
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    round: str
    loaded: bool
    refusal: str
    steps: int
    def __init__(self, round: _Optional[str] = ..., loaded: _Optional[bool] = ..., refusal: _Optional[str] = ..., steps: _Optional[int] = ...) -> None: ...

class HoldRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class HoldReply(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class StatusRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Status(_message.Message):
    __slots__ = ("ready", "stage", "config", "conditions", "stage_times", "progress", "shards", "leases", "tallies", "placement", "host_bytes", "version", "has_lender")
    READY_FIELD_NUMBER: _ClassVar[int]
    STAGE_FIELD_NUMBER: _ClassVar[int]
    CONFIG_FIELD_NUMBER: _ClassVar[int]
    CONDITIONS_FIELD_NUMBER: _ClassVar[int]
    STAGE_TIMES_FIELD_NUMBER: _ClassVar[int]
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    SHARDS_FIELD_NUMBER: _ClassVar[int]
    LEASES_FIELD_NUMBER: _ClassVar[int]
    TALLIES_FIELD_NUMBER: _ClassVar[int]
    PLACEMENT_FIELD_NUMBER: _ClassVar[int]
    HOST_BYTES_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    HAS_LENDER_FIELD_NUMBER: _ClassVar[int]
    ready: bool
    stage: str
    config: RunningConfig
    conditions: _containers.RepeatedCompositeFieldContainer[Condition]
    stage_times: _containers.RepeatedCompositeFieldContainer[StageTime]
    progress: Progress
    shards: _containers.RepeatedCompositeFieldContainer[ShardStatus]
    leases: int
    tallies: _containers.RepeatedCompositeFieldContainer[Tally]
    placement: Placement
    host_bytes: int
    version: str
    has_lender: bool
    def __init__(self, ready: _Optional[bool] = ..., stage: _Optional[str] = ..., config: _Optional[_Union[RunningConfig, _Mapping]] = ..., conditions: _Optional[_Iterable[_Union[Condition, _Mapping]]] = ..., stage_times: _Optional[_Iterable[_Union[StageTime, _Mapping]]] = ..., progress: _Optional[_Union[Progress, _Mapping]] = ..., shards: _Optional[_Iterable[_Union[ShardStatus, _Mapping]]] = ..., leases: _Optional[int] = ..., tallies: _Optional[_Iterable[_Union[Tally, _Mapping]]] = ..., placement: _Optional[_Union[Placement, _Mapping]] = ..., host_bytes: _Optional[int] = ..., version: _Optional[str] = ..., has_lender: _Optional[bool] = ...) -> None: ...

class Tally(_message.Message):
    __slots__ = ("result", "reason", "count")
    RESULT_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    result: str
    reason: str
    count: int
    def __init__(self, result: _Optional[str] = ..., reason: _Optional[str] = ..., count: _Optional[int] = ...) -> None: ...

class RunningConfig(_message.Message):
    __slots__ = ("model", "revision", "engine", "transport", "gpus", "dtype")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    REVISION_FIELD_NUMBER: _ClassVar[int]
    ENGINE_FIELD_NUMBER: _ClassVar[int]
    TRANSPORT_FIELD_NUMBER: _ClassVar[int]
    GPUS_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    model: str
    revision: str
    engine: str
    transport: str
    gpus: _containers.RepeatedScalarFieldContainer[str]
    dtype: str
    def __init__(self, model: _Optional[str] = ..., revision: _Optional[str] = ..., engine: _Optional[str] = ..., transport: _Optional[str] = ..., gpus: _Optional[_Iterable[str]] = ..., dtype: _Optional[str] = ...) -> None: ...

class Condition(_message.Message):
    __slots__ = ("type", "status", "reason", "message")
    TYPE_FIELD_NUMBER: _ClassVar[int]
    STATUS_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    type: str
    status: bool
    reason: str
    message: str
    def __init__(self, type: _Optional[str] = ..., status: _Optional[bool] = ..., reason: _Optional[str] = ..., message: _Optional[str] = ...) -> None: ...

class StageTime(_message.Message):
    __slots__ = ("stage", "seconds")
    STAGE_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    stage: str
    seconds: float
    def __init__(self, stage: _Optional[str] = ..., seconds: _Optional[float] = ...) -> None: ...

class Progress(_message.Message):
    __slots__ = ("done_bytes", "total_bytes")
    DONE_BYTES_FIELD_NUMBER: _ClassVar[int]
    TOTAL_BYTES_FIELD_NUMBER: _ClassVar[int]
    done_bytes: int
    total_bytes: int
    def __init__(self, done_bytes: _Optional[int] = ..., total_bytes: _Optional[int] = ...) -> None: ...

class ShardStatus(_message.Message):
    __slots__ = ("key", "resident_bytes", "tensors", "segments", "model", "digest", "device", "leases", "retired", "tuning", "clean_up", "tier", "parked")
    KEY_FIELD_NUMBER: _ClassVar[int]
    RESIDENT_BYTES_FIELD_NUMBER: _ClassVar[int]
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    SEGMENTS_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    LEASES_FIELD_NUMBER: _ClassVar[int]
    RETIRED_FIELD_NUMBER: _ClassVar[int]
    TUNING_FIELD_NUMBER: _ClassVar[int]
    CLEAN_UP_FIELD_NUMBER: _ClassVar[int]
    TIER_FIELD_NUMBER: _ClassVar[int]
    PARKED_FIELD_NUMBER: _ClassVar[int]
    key: ShardKey
    resident_bytes: int
    tensors: int
    segments: int
    model: str
    digest: str
    device: str
    leases: int
    retired: bool
    tuning: Tuning
    clean_up: CleanUp
    tier: str
    parked: bool
    def __init__(self, key: _Optional[_Union[ShardKey, _Mapping]] = ..., resident_bytes: _Optional[int] = ..., tensors: _Optional[int] = ..., segments: _Optional[int] = ..., model: _Optional[str] = ..., digest: _Optional[str] = ..., device: _Optional[str] = ..., leases: _Optional[int] = ..., retired: _Optional[bool] = ..., tuning: _Optional[_Union[Tuning, _Mapping]] = ..., clean_up: _Optional[_Union[CleanUp, _Mapping]] = ..., tier: _Optional[str] = ..., parked: _Optional[bool] = ...) -> None: ...

class Failure(_message.Message):
    __slots__ = ("reason", "message")
    REASON_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    reason: str
    message: str
    def __init__(self, reason: _Optional[str] = ..., message: _Optional[str] = ...) -> None: ...

class LeaseFrame(_message.Message):
    __slots__ = ("version", "acquire", "resume", "waiting", "grant", "refusal", "draining", "recall", "offer", "copy_found", "hand_off", "released", "reload", "verify", "outcome", "done", "tally", "park", "wake", "is_current", "tenant", "others")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    ACQUIRE_FIELD_NUMBER: _ClassVar[int]
    RESUME_FIELD_NUMBER: _ClassVar[int]
    WAITING_FIELD_NUMBER: _ClassVar[int]
    GRANT_FIELD_NUMBER: _ClassVar[int]
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    DRAINING_FIELD_NUMBER: _ClassVar[int]
    RECALL_FIELD_NUMBER: _ClassVar[int]
    OFFER_FIELD_NUMBER: _ClassVar[int]
    COPY_FOUND_FIELD_NUMBER: _ClassVar[int]
    HAND_OFF_FIELD_NUMBER: _ClassVar[int]
    RELEASED_FIELD_NUMBER: _ClassVar[int]
    RELOAD_FIELD_NUMBER: _ClassVar[int]
    VERIFY_FIELD_NUMBER: _ClassVar[int]
    OUTCOME_FIELD_NUMBER: _ClassVar[int]
    DONE_FIELD_NUMBER: _ClassVar[int]
    TALLY_FIELD_NUMBER: _ClassVar[int]
    PARK_FIELD_NUMBER: _ClassVar[int]
    WAKE_FIELD_NUMBER: _ClassVar[int]
    IS_CURRENT_FIELD_NUMBER: _ClassVar[int]
    TENANT_FIELD_NUMBER: _ClassVar[int]
    OTHERS_FIELD_NUMBER: _ClassVar[int]
    version: int
    acquire: Acquire
    resume: ShardKey
    waiting: str
    grant: Grant
    refusal: Failure
    draining: bool
    recall: bool
    offer: ShardKey
    copy_found: str
    hand_off: HandOff
    released: bool
    reload: bool
    verify: bool
    outcome: Outcome
    done: bool
    tally: Tally
    park: Components
    wake: Components
    is_current: bool
    tenant: Tenant
    others: Tenants
    def __init__(self, version: _Optional[int] = ..., acquire: _Optional[_Union[Acquire, _Mapping]] = ..., resume: _Optional[_Union[ShardKey, _Mapping]] = ..., waiting: _Optional[str] = ..., grant: _Optional[_Union[Grant, _Mapping]] = ..., refusal: _Optional[_Union[Failure, _Mapping]] = ..., draining: _Optional[bool] = ..., recall: _Optional[bool] = ..., offer: _Optional[_Union[ShardKey, _Mapping]] = ..., copy_found: _Optional[str] = ..., hand_off: _Optional[_Union[HandOff, _Mapping]] = ..., released: _Optional[bool] = ..., reload: _Optional[bool] = ..., verify: _Optional[bool] = ..., outcome: _Optional[_Union[Outcome, _Mapping]] = ..., done: _Optional[bool] = ..., tally: _Optional[_Union[Tally, _Mapping]] = ..., park: _Optional[_Union[Components, _Mapping]] = ..., wake: _Optional[_Union[Components, _Mapping]] = ..., is_current: _Optional[bool] = ..., tenant: _Optional[_Union[Tenant, _Mapping]] = ..., others: _Optional[_Union[Tenants, _Mapping]] = ...) -> None: ...

class Tenant(_message.Message):
    __slots__ = ("since_ns", "can_lend", "headroom_bytes", "made_room_for", "held_bytes")
    SINCE_NS_FIELD_NUMBER: _ClassVar[int]
    CAN_LEND_FIELD_NUMBER: _ClassVar[int]
    HEADROOM_BYTES_FIELD_NUMBER: _ClassVar[int]
    MADE_ROOM_FOR_FIELD_NUMBER: _ClassVar[int]
    HELD_BYTES_FIELD_NUMBER: _ClassVar[int]
    since_ns: int
    can_lend: bool
    headroom_bytes: int
    made_room_for: _containers.RepeatedScalarFieldContainer[int]
    held_bytes: int
    def __init__(self, since_ns: _Optional[int] = ..., can_lend: _Optional[bool] = ..., headroom_bytes: _Optional[int] = ..., made_room_for: _Optional[_Iterable[int]] = ..., held_bytes: _Optional[int] = ...) -> None: ...

class Tenants(_message.Message):
    __slots__ = ("tenants",)
    TENANTS_FIELD_NUMBER: _ClassVar[int]
    tenants: _containers.RepeatedCompositeFieldContainer[Tenant]
    def __init__(self, tenants: _Optional[_Iterable[_Union[Tenant, _Mapping]]] = ...) -> None: ...

class Components(_message.Message):
    __slots__ = ("names",)
    NAMES_FIELD_NUMBER: _ClassVar[int]
    names: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, names: _Optional[_Iterable[str]] = ...) -> None: ...

class Acquire(_message.Message):
    __slots__ = ("component", "rank", "device", "with_manifest", "moved_to", "may_be_unchecked")
    COMPONENT_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    WITH_MANIFEST_FIELD_NUMBER: _ClassVar[int]
    MOVED_TO_FIELD_NUMBER: _ClassVar[int]
    MAY_BE_UNCHECKED_FIELD_NUMBER: _ClassVar[int]
    component: str
    rank: int
    device: str
    with_manifest: bool
    moved_to: str
    may_be_unchecked: bool
    def __init__(self, component: _Optional[str] = ..., rank: _Optional[int] = ..., device: _Optional[str] = ..., with_manifest: _Optional[bool] = ..., moved_to: _Optional[str] = ..., may_be_unchecked: _Optional[bool] = ...) -> None: ...

class Grant(_message.Message):
    __slots__ = ("key", "ticket", "published", "is_unchecked")
    KEY_FIELD_NUMBER: _ClassVar[int]
    TICKET_FIELD_NUMBER: _ClassVar[int]
    PUBLISHED_FIELD_NUMBER: _ClassVar[int]
    IS_UNCHECKED_FIELD_NUMBER: _ClassVar[int]
    key: ShardKey
    ticket: str
    published: ManifestReply
    is_unchecked: bool
    def __init__(self, key: _Optional[_Union[ShardKey, _Mapping]] = ..., ticket: _Optional[str] = ..., published: _Optional[_Union[ManifestReply, _Mapping]] = ..., is_unchecked: _Optional[bool] = ...) -> None: ...

class HandOff(_message.Message):
    __slots__ = ("release",)
    RELEASE_FIELD_NUMBER: _ClassVar[int]
    release: bool
    def __init__(self, release: _Optional[bool] = ...) -> None: ...

class Outcome(_message.Message):
    __slots__ = ("key", "tensors", "differing", "differences", "damaged", "replaced", "move", "by_digests")
    KEY_FIELD_NUMBER: _ClassVar[int]
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    DIFFERING_FIELD_NUMBER: _ClassVar[int]
    DIFFERENCES_FIELD_NUMBER: _ClassVar[int]
    DAMAGED_FIELD_NUMBER: _ClassVar[int]
    REPLACED_FIELD_NUMBER: _ClassVar[int]
    MOVE_FIELD_NUMBER: _ClassVar[int]
    BY_DIGESTS_FIELD_NUMBER: _ClassVar[int]
    key: ShardKey
    tensors: int
    differing: int
    differences: _containers.RepeatedScalarFieldContainer[str]
    damaged: bool
    replaced: bool
    move: Move
    by_digests: bool
    def __init__(self, key: _Optional[_Union[ShardKey, _Mapping]] = ..., tensors: _Optional[int] = ..., differing: _Optional[int] = ..., differences: _Optional[_Iterable[str]] = ..., damaged: _Optional[bool] = ..., replaced: _Optional[bool] = ..., move: _Optional[_Union[Move, _Mapping]] = ..., by_digests: _Optional[bool] = ...) -> None: ...

class Move(_message.Message):
    __slots__ = ("bytes", "copy_seconds", "start_seconds")
    BYTES_FIELD_NUMBER: _ClassVar[int]
    COPY_SECONDS_FIELD_NUMBER: _ClassVar[int]
    START_SECONDS_FIELD_NUMBER: _ClassVar[int]
    bytes: int
    copy_seconds: float
    start_seconds: float
    def __init__(self, bytes: _Optional[int] = ..., copy_seconds: _Optional[float] = ..., start_seconds: _Optional[float] = ...) -> None: ...

class BuilderOrder(_message.Message):
    __slots__ = ("action", "details", "key", "resident", "rendezvous", "devices", "others", "size", "transport", "room_bytes", "host_use", "with_digest", "warm_up")
    ACTION_FIELD_NUMBER: _ClassVar[int]
    DETAILS_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    RESIDENT_FIELD_NUMBER: _ClassVar[int]
    RENDEZVOUS_FIELD_NUMBER: _ClassVar[int]
    DEVICES_FIELD_NUMBER: _ClassVar[int]
    OTHERS_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    TRANSPORT_FIELD_NUMBER: _ClassVar[int]
    ROOM_BYTES_FIELD_NUMBER: _ClassVar[int]
    HOST_USE_FIELD_NUMBER: _ClassVar[int]
    WITH_DIGEST_FIELD_NUMBER: _ClassVar[int]
    WARM_UP_FIELD_NUMBER: _ClassVar[int]
    action: str
    details: str
    key: ShardKey
    resident: ManifestReply
    rendezvous: str
    devices: _containers.RepeatedScalarFieldContainer[str]
    others: _containers.RepeatedCompositeFieldContainer[ManifestReply]
    size: int
    transport: str
    room_bytes: int
    host_use: HostUse
    with_digest: bool
    warm_up: str
    def __init__(self, action: _Optional[str] = ..., details: _Optional[str] = ..., key: _Optional[_Union[ShardKey, _Mapping]] = ..., resident: _Optional[_Union[ManifestReply, _Mapping]] = ..., rendezvous: _Optional[str] = ..., devices: _Optional[_Iterable[str]] = ..., others: _Optional[_Iterable[_Union[ManifestReply, _Mapping]]] = ..., size: _Optional[int] = ..., transport: _Optional[str] = ..., room_bytes: _Optional[int] = ..., host_use: _Optional[_Union[HostUse, _Mapping]] = ..., with_digest: _Optional[bool] = ..., warm_up: _Optional[str] = ...) -> None: ...

class HostUse(_message.Message):
    __slots__ = ("held_bytes", "needed_bytes")
    HELD_BYTES_FIELD_NUMBER: _ClassVar[int]
    NEEDED_BYTES_FIELD_NUMBER: _ClassVar[int]
    held_bytes: int
    needed_bytes: int
    def __init__(self, held_bytes: _Optional[int] = ..., needed_bytes: _Optional[int] = ...) -> None: ...

class BuilderReport(_message.Message):
    __slots__ = ("stage", "done_bytes", "failure", "note", "progress", "plan", "demand", "published", "outcome", "digest", "tuning", "swept", "readings", "moved", "probed", "joining", "wanted_bytes", "metering")
    STAGE_FIELD_NUMBER: _ClassVar[int]
    DONE_BYTES_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    NOTE_FIELD_NUMBER: _ClassVar[int]
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    PLAN_FIELD_NUMBER: _ClassVar[int]
    DEMAND_FIELD_NUMBER: _ClassVar[int]
    PUBLISHED_FIELD_NUMBER: _ClassVar[int]
    OUTCOME_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    TUNING_FIELD_NUMBER: _ClassVar[int]
    SWEPT_FIELD_NUMBER: _ClassVar[int]
    READINGS_FIELD_NUMBER: _ClassVar[int]
    MOVED_FIELD_NUMBER: _ClassVar[int]
    PROBED_FIELD_NUMBER: _ClassVar[int]
    JOINING_FIELD_NUMBER: _ClassVar[int]
    WANTED_BYTES_FIELD_NUMBER: _ClassVar[int]
    METERING_FIELD_NUMBER: _ClassVar[int]
    stage: str
    done_bytes: int
    failure: Failure
    note: str
    progress: Progress
    plan: Plan
    demand: Demand
    published: ManifestReply
    outcome: Outcome
    digest: str
    tuning: Tuning
    swept: Swept
    readings: Readings
    moved: Moved
    probed: Probed
    joining: int
    wanted_bytes: int
    metering: int
    def __init__(self, stage: _Optional[str] = ..., done_bytes: _Optional[int] = ..., failure: _Optional[_Union[Failure, _Mapping]] = ..., note: _Optional[str] = ..., progress: _Optional[_Union[Progress, _Mapping]] = ..., plan: _Optional[_Union[Plan, _Mapping]] = ..., demand: _Optional[_Union[Demand, _Mapping]] = ..., published: _Optional[_Union[ManifestReply, _Mapping]] = ..., outcome: _Optional[_Union[Outcome, _Mapping]] = ..., digest: _Optional[str] = ..., tuning: _Optional[_Union[Tuning, _Mapping]] = ..., swept: _Optional[_Union[Swept, _Mapping]] = ..., readings: _Optional[_Union[Readings, _Mapping]] = ..., moved: _Optional[_Union[Moved, _Mapping]] = ..., probed: _Optional[_Union[Probed, _Mapping]] = ..., joining: _Optional[int] = ..., wanted_bytes: _Optional[int] = ..., metering: _Optional[int] = ...) -> None: ...

class Moved(_message.Message):
    __slots__ = ("ipc_handles", "seconds")
    IPC_HANDLES_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    ipc_handles: _containers.RepeatedScalarFieldContainer[bytes]
    seconds: float
    def __init__(self, ipc_handles: _Optional[_Iterable[bytes]] = ..., seconds: _Optional[float] = ...) -> None: ...

class Probed(_message.Message):
    __slots__ = ("baseline_bytes", "peak_bytes", "moved_bytes", "capacity_bytes", "compiled")
    class MovedBytesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    BASELINE_BYTES_FIELD_NUMBER: _ClassVar[int]
    PEAK_BYTES_FIELD_NUMBER: _ClassVar[int]
    MOVED_BYTES_FIELD_NUMBER: _ClassVar[int]
    CAPACITY_BYTES_FIELD_NUMBER: _ClassVar[int]
    COMPILED_FIELD_NUMBER: _ClassVar[int]
    baseline_bytes: int
    peak_bytes: int
    moved_bytes: _containers.ScalarMap[str, int]
    capacity_bytes: int
    compiled: bool
    def __init__(self, baseline_bytes: _Optional[int] = ..., peak_bytes: _Optional[int] = ..., moved_bytes: _Optional[_Mapping[str, int]] = ..., capacity_bytes: _Optional[int] = ..., compiled: _Optional[bool] = ...) -> None: ...

class Swept(_message.Message):
    __slots__ = ("before_bytes", "after_bytes")
    BEFORE_BYTES_FIELD_NUMBER: _ClassVar[int]
    AFTER_BYTES_FIELD_NUMBER: _ClassVar[int]
    before_bytes: int
    after_bytes: int
    def __init__(self, before_bytes: _Optional[int] = ..., after_bytes: _Optional[int] = ...) -> None: ...

class Readings(_message.Message):
    __slots__ = ("used_bytes", "holders")
    class UsedBytesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    USED_BYTES_FIELD_NUMBER: _ClassVar[int]
    HOLDERS_FIELD_NUMBER: _ClassVar[int]
    used_bytes: _containers.ScalarMap[str, int]
    holders: _containers.RepeatedCompositeFieldContainer[Holder]
    def __init__(self, used_bytes: _Optional[_Mapping[str, int]] = ..., holders: _Optional[_Iterable[_Union[Holder, _Mapping]]] = ...) -> None: ...

class Holder(_message.Message):
    __slots__ = ("builder", "pid", "used_bytes")
    BUILDER_FIELD_NUMBER: _ClassVar[int]
    PID_FIELD_NUMBER: _ClassVar[int]
    USED_BYTES_FIELD_NUMBER: _ClassVar[int]
    builder: str
    pid: int
    used_bytes: int
    def __init__(self, builder: _Optional[str] = ..., pid: _Optional[int] = ..., used_bytes: _Optional[int] = ...) -> None: ...

class Plan(_message.Message):
    __slots__ = ("config", "source", "unchanged")
    CONFIG_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    UNCHANGED_FIELD_NUMBER: _ClassVar[int]
    config: str
    source: Source
    unchanged: bool
    def __init__(self, config: _Optional[str] = ..., source: _Optional[_Union[Source, _Mapping]] = ..., unchanged: _Optional[bool] = ...) -> None: ...

class Demand(_message.Message):
    __slots__ = ("needed_bytes", "capacity_bytes")
    NEEDED_BYTES_FIELD_NUMBER: _ClassVar[int]
    CAPACITY_BYTES_FIELD_NUMBER: _ClassVar[int]
    needed_bytes: int
    capacity_bytes: int
    def __init__(self, needed_bytes: _Optional[int] = ..., capacity_bytes: _Optional[int] = ...) -> None: ...


class HealthCheckRequest(_message.Message):
    __slots__ = ("service",)
    SERVICE_FIELD_NUMBER: _ClassVar[int]
    service: str
    def __init__(self, service: _Optional[str] = ...) -> None: ...

class HealthCheckResponse(_message.Message):
    __slots__ = ("status",)
    class ServingStatus(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        UNKNOWN: _ClassVar[HealthCheckResponse.ServingStatus]
        SERVING: _ClassVar[HealthCheckResponse.ServingStatus]
        NOT_SERVING: _ClassVar[HealthCheckResponse.ServingStatus]
        SERVICE_UNKNOWN: _ClassVar[HealthCheckResponse.ServingStatus]
    UNKNOWN: HealthCheckResponse.ServingStatus
    SERVING: HealthCheckResponse.ServingStatus
    NOT_SERVING: HealthCheckResponse.ServingStatus
    SERVICE_UNKNOWN: HealthCheckResponse.ServingStatus
    STATUS_FIELD_NUMBER: _ClassVar[int]
    status: HealthCheckResponse.ServingStatus
    def __init__(self, status: _Optional[_Union[HealthCheckResponse.ServingStatus, str]] = ...) -> None: ...
