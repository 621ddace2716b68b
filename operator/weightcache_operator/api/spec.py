"""What a user asks for."""

from enum import StrEnum
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, ConfigDict, Field, field_validator

from weightcache.engines.dialect import Dialect
from weightcache.engines.registry import AS_STORED, DIALECTS, NAMES, SERVERS, TITLES
from weightcache.protocol.manifest import DEFAULT_COMPONENT
from weightcache.protocol.status import Tier
from weightcache_operator.api.names import NAME_FORM
from weightcache_operator.api.records import Record, keyed_by, rules
from weightcache_operator.api.residency import Residency, TierName
from weightcache_operator.api.template import PodTemplate

_IMAGE_FORM = "oci://[A-Za-z0-9][A-Za-z0-9._:/@-]*[A-Za-z0-9_]"
_MODEL_FORMS = rf"^(hf://[^@ ]+(@[^ ]+)?|pvc://{NAME_FORM}(/.*)?|(s3|gs)://[^/ ]+(/.*)?|{_IMAGE_FORM}|/.+)$"
_CLIMBS = r"^(pvc|s3|gs)://.*/[.][.](/|$)"
_FUNCTION_FORMS = r"^([A-Za-z_][A-Za-z0-9_.]*|/.+[.]py):[A-Za-z_][A-Za-z0-9_]*$"
_ARGUMENT_FORMS = (
    r"^--(dtype=(auto|bfloat16|float16|float32|float64)|tensor-parallel=([1-9]|[1-5][0-9]|6[0-4])"
    r"|(writable|subfolder|variant)=.+|trust-remote-code)$"
)
_POD_ONLY = (
    *("labels", "annotations", "nodeSelector", "affinity", "tolerations"),
    *("priorityClassName", "serviceAccountName", "securityContext"),
)


def _known_engine(name: str) -> str:
    if name not in NAMES:
        raise ValueError(f"this release has no engine {name!r}")
    return name


def _matching(forms: str, message: str, max_length: int) -> Any:
    return Field(max_length=max_length, json_schema_extra=rules((f"self.matches('{forms}')", message)))


Model = Annotated[
    str,
    Field(
        max_length=1024,
        json_schema_extra=rules(
            (
                f"self.matches('{_MODEL_FORMS}')",
                "must be hf://NAME[@REVISION], pvc://CLAIM/PATH, s3://BUCKET/PATH, gs://BUCKET/PATH, "
                "oci://IMAGE or an absolute path in the image",
            ),
            (
                f"!self.matches('{_CLIMBS}')",
                "must stay within its claim or bucket: write the path without ..",
            ),
        ),
    ),
]
Argument = Annotated[str, Field(min_length=1, max_length=1024)]
ObjectName = Annotated[str, _matching(f"^{NAME_FORM}$", "must be the name of an object, in lower case", 253)]
EngineName = Annotated[str, Field(json_schema_extra={"enum": list(NAMES)}), AfterValidator(_known_engine)]
_IS_SERVER = f"self.engine.name in {list(SERVERS)}"
_NO_COMPONENTS = "!has(self.components) || size(self.components) == 0"
_PARKS = "has(self.residency) && (self.residency.parking || has(self.residency.idleSeconds))"
_NEEDS_GPU_TIER = f"{' and '.join(TITLES)} need their weights on the GPU: leave out tier"


def _known_arguments(engine_field: str) -> ConfigDict:
    rule = (
        f"self.{engine_field} in {list(SERVERS)} || !has(self.args)"
        f" || self.args.all(each, each.matches('{_ARGUMENT_FORMS}'))"
    )
    message = (
        "args must be --dtype=auto|bfloat16|float16|float32|float64, --tensor-parallel=1 to 64, "
        "--writable=PATTERN, --subfolder=PATH, --variant=NAME or --trust-remote-code, "
        f"unless the engine is {' or '.join(TITLES)}"
    )
    return ConfigDict(json_schema_extra=rules((rule, message)))


class Access(StrEnum):
    """How daemon and engine get the same GPUs."""

    DRA = "DRA"
    DEVICE_PLUGIN = "DevicePlugin"
    SAME_CONTAINER = "SameContainer"


class Naming(StrEnum):
    """How the container runtime is told which of a device plugin's GPUs an engine gets."""

    UUID = "UUID"
    CDI = "CDI"
    NRI = "NRI"


class Engine(Record):
    model_config = _known_arguments("name")

    name: EngineName = "auto"
    """`transformers` caches a loaded model and `safetensors` the tensors as stored. `auto` is the first where
    it knows the model's config. `vllm` and `sglang` cache what that engine itself loads. `vllm-plugin` is
    another name for `vllm`. vLLM loads the `Dense` layers of Sentence Transformers from its own disk."""
    image: str = Field(default="", min_length=1)
    """The image that the engine pods run. The daemon runs in it too, with `python3`."""
    args: list[Argument] = Field(default=[], max_length=64)
    """`--dtype=DTYPE`, `--tensor-parallel=RANKS`, `--writable=PATTERN`, `--subfolder=PATH`, `--variant=NAME`
    and `--trust-remote-code`, which holds for every component. For vLLM and SGLang, the engine's own
    arguments. Those for clients, such as `--port`, are dropped, and those that the keeper sets, such as
    `--model` and `--revision`, are refused. Tensor parallelism defaults to the GPUs that the other sizes
    leave. Features that move or change weights are refused, such as sleep mode, offloading, expert load
    balancing and weight transfer."""


class Component(Record):
    model_config = _known_arguments("engine")

    name: str = _matching(
        r"^[A-Za-z0-9_][A-Za-z0-9_-]*$", "must be letters, digits, _ and -, and not start with -", 63
    )
    """What engines pass to `attach`."""
    model: Model
    """As `spec.model`."""
    engine: EngineName = "auto"
    """As `spec.engine.name`."""
    args: list[Argument] = Field(default=[], max_length=32)
    """As `spec.engine.args`."""
    tier: TierName = "GPU"
    """As `spec.tier`, which it does not inherit."""


class SecretKey(Record):
    name: ObjectName
    """A Secret in the cache's namespace."""
    key: str = Field(default="token", min_length=1)
    """Its key."""


class Workload(Record):
    kind: Literal["Deployment", "StatefulSet", "LeaderWorkerSet"]
    """Its kind."""
    name: ObjectName
    """Its name, in the cache's namespace."""

    def __str__(self) -> str:
        return f"{self.kind} {self.name}"


class Hub(Record):
    token_secret: SecretKey | None = None
    """The token for a private or gated model."""
    store_secret: ObjectName | None = None
    """A Secret with KServe's keys: `AWS_ACCESS_KEY_ID`, `AWS_SECRET_ACCESS_KEY` and any other variable for
    `s3://`, and `gcloud-application-credentials.json` for `gs://`. The key must be allowed to list the
    model's folder and read its objects. Without a Secret, the keeper uses IRSA, EKS Pod Identity or Workload
    Identity through `podTemplate.serviceAccountName`, or a public Cloud Storage bucket. KServe's annotations
    are not read, so give variables, here or in `podTemplate.env`: `S3_ENDPOINT` and `S3_USE_HTTPS` (or
    `AWS_ENDPOINT_URL`) for `s3-endpoint` and `s3-usehttps`, `AWS_DEFAULT_REGION` for `s3-region`,
    `S3_VERIFY_SSL` for `s3-verifyssl`, `AWS_CA_BUNDLE` for `s3-cabundle`, `S3_USER_VIRTUAL_BUCKET` for
    `s3-usevirtualbucket`, and `awsAnonymousCredential` for `s3-useanoncredential`."""
    download_claim: ObjectName | None = None
    """A PersistentVolumeClaim that keeps downloads when a daemon pod is replaced. Every replica mounts it.
    Without it, only a cache with `targetRef` downloads to the engine pod's own claim, such as one at
    `/root/.cache`."""


class Warmup(Record):
    function: str | None = Field(
        default=None,
        max_length=1024,
        json_schema_extra=rules(
            (f"self.matches('{_FUNCTION_FORMS}')", "must be MODULE:FUNCTION or /PATH/FILE.py:FUNCTION")
        ),
    )
    """`MODULE:FUNCTION` or `/PATH/FILE.py:FUNCTION` in the image, to call on the weights. If it fails, the
    replica does not become ready. The file can also be on the model's claim, at `/mnt/weightcache-model`."""
    max_tokens: int = Field(default=2048, ge=1, le=1 << 20)
    """The most tokens that engines put through the model at once. Kernels are tuned at steps up to it."""
    timeout_seconds: int = Field(default=1800, ge=1, le=86400)
    """The limit for tuning, again for the function, and again for the clean-up. It also limits each start of
    vLLM or SGLang in a build, so raise it for a large model."""


def _also_false(schema: dict[str, Any]) -> None:
    """kubectl reads an unquoted Off as the boolean, so the field has no one type."""
    del schema["type"]
    schema["enum"].append(False)
    schema["x-kubernetes-preserve-unknown-fields"] = True


class Spec(Record):
    model_config = ConfigDict(
        json_schema_extra=rules(
            (
                "has(self.targetRef) || (has(self.model) && has(self.engine.image))",
                "give model and engine.image, or a targetRef for them to follow from",
            ),
            (
                "!has(self.targetRef) || (self.replicas == 1 && self.gpus == 1 && self.nodes == 1)",
                "with targetRef, leave out replicas, gpus and nodes: the workload decides them",
            ),
            (
                "!has(self.targetRef) || self.placement == 'Pod'"
                " || self.gpuAccess in ['Auto', 'SameContainer']",
                "with targetRef, a Sidecar is in the engine's own container: leave out gpuAccess",
            ),
            ("self.transport != 'memfd' || self.gpus == 0", "transport memfd is host memory: set gpus to 0"),
            (
                "!(self.transport in ['vmm', 'ipc']) || self.gpus > 0",
                "transports vmm and ipc need a GPU: set gpus to 1",
            ),
            ("self.gpuAccess == 'Auto' || self.gpus > 0", "gpuAccess needs a GPU: set gpus to 1"),
            (
                "self.gpuAccess != 'SameContainer' || self.placement == 'Sidecar'",
                "gpuAccess SameContainer runs the daemon in the engine's pod: set placement to Sidecar",
            ),
            (
                f"self.gpus <= 1 || self.engine.name != '{AS_STORED}'",
                f"the {AS_STORED} engine cannot shard a model: set gpus to 1",
            ),
            (
                "self.gpus > 0 || (self.tier == 'GPU'"
                " && (!has(self.components) || self.components.all(c, c.tier == 'GPU')))",
                "tiers Host and Auto need a GPU to run on: set gpus to 1, or leave out tier",
            ),
            (f"self.tier == 'GPU' || !({_IS_SERVER})", _NEEDS_GPU_TIER),
            (f"self.gpus > 0 || !({_PARKS})", "parking frees a GPU's memory: set gpus to 1"),
            (
                f"self.nodes == 1 || ({_IS_SERVER} && self.placement == 'Pod')",
                f"nodes needs the engine {' or '.join(DIALECTS)}, and placement Pod",
            ),
            (f"self.nodes == 1 || {_NO_COMPONENTS}", "a replica that spans nodes takes no components"),
            (
                "self.placement == 'Pod' || (self.replicas == 1 && !has(self.enginesPerReplica))",
                "with placement Sidecar each engine pod is a replica: scale the Deployment, "
                "and leave out replicas and enginesPerReplica",
            ),
            (
                "self.placement == 'Pod' || !has(self.podTemplate) || !("
                + " || ".join(f"has(self.podTemplate.{field})" for field in _POD_ONLY)
                + ")",
                "with placement Sidecar the pod is the engine's: podTemplate takes only "
                "imagePullSecrets, volumes, volumeMounts, env and resources",
            ),
            (
                "self.placement != 'Pod' || !has(self.podTemplate) || !has(self.podTemplate.volumeMounts)"
                " || self.podTemplate.volumeMounts.all(m, has(self.podTemplate.volumes)"
                " && self.podTemplate.volumes.exists(v, v.name == m.name))",
                "each of podTemplate.volumeMounts must name one of podTemplate.volumes",
            ),
        )
    )

    target_ref: Workload | None = None
    """A workload with this cache's label, whose pods the replicas follow. Unless this spec gives them, a
    daemon pod copies an engine pod's image, GPUs, variables, volumes, user, limits, service account and node
    constraints, and the init containers that fill those volumes. For vLLM and SGLang it copies the model and
    the arguments too. A pod gets a new replica if it differs in the image, the model, the GPUs, a claim, a
    flag that shapes the weights or a variable such as `VLLM_*`."""
    retain_seconds: int = Field(default=600, ge=0, le=(1 << 31) - 1)
    """With `targetRef`, how long a replica keeps its weights and its GPUs after its last engine has gone. It
    goes sooner if another replica of the cache needs its GPU, or if the workload loses the label."""
    model: Model = ""
    """`hf://NAME[@REVISION]`, `pvc://CLAIM/PATH`, `s3://BUCKET/PATH`, `gs://BUCKET/PATH`, `oci://IMAGE`, or
    an absolute path in the daemon's container. The kubelet pulls an `oci://` image, so status shows its
    errors but no progress. A pod of vLLM or SGLang that names that URL gets the same volume and pull
    secrets."""
    engine: Engine = Engine()
    """What loads the model."""
    tier: TierName = "GPU"
    """Where `spec.model` lives. `Host` is host memory, from which engines bring it to the GPU for each
    forward pass. `Auto` is either, as a measurement decides."""
    components: list[Component] = Field(
        default=[],
        max_length=16,
        json_schema_extra=keyed_by("name")
        | rules(
            (
                f"self.all(c, c.name != '{DEFAULT_COMPONENT}')",
                f"the name {DEFAULT_COMPONENT} is spec.model's",
            ),
            (f"self.all(c, c.tier == 'GPU' || !(c.engine in {list(SERVERS)}))", _NEEDS_GPU_TIER),
        ),
    )
    """Further models for each replica to hold, such as a draft. vLLM's draft is cached if it is in the
    `--speculative-config` of `engine.args`, or if it is standalone and the component `draft`. Any other draft
    loads from the engine's disk."""
    hub: Hub = Hub()
    """For `hf://`, `s3://` and `gs://` models."""
    replicas: int = Field(default=1, ge=0, le=256)
    """How many daemon pods hold a copy of the weights. A rollout or a drain may add as many again, and no
    more."""
    engines_per_replica: int | None = Field(default=None, ge=1, le=1024)
    """The most engine pods that share a replica. By default that is 1 with GPUs or `targetRef`, and
    otherwise any number. Only the default lets a successor start beside the pod that it replaces."""
    gpus: int = Field(default=1, ge=0, le=16)
    """GPUs for each daemon pod, over which the model is sharded. 0 keeps the weights in host memory."""
    nodes: int = Field(default=1, ge=1, le=64)
    """How many daemon pods, each on another node, make one replica. With more than 1, the cache can have no
    `components`. Its daemon pods load and are replaced together, and must reach each other on any port. An
    engine that spans nodes never starts beside the one that it replaces."""
    gpu_access: Literal["Auto", "DRA", "DevicePlugin", "SameContainer"] = "Auto"
    """How daemon and engine get the same GPUs. With `DRA` both name one ResourceClaim. A pod that got the
    wrong replica's claim is made again, which a Job counts as a failure. With `DevicePlugin` the daemon
    reserves the GPUs, and the engine is told their names. With `SameContainer` the keeper runs in the
    engine's container, which must have a `command`, and a failed liveness probe loses the weights. A
    `Sidecar` cache gets that route if it has a `targetRef`, or with `Auto` under the GPU Operator's NRI
    plugin. `Auto` follows from the cluster's drivers, nodes and quotas. It keeps a route that is in use,
    unless its target moves to other nodes. It passes over DRA where a claim would escape the namespace's
    quota on `nvidia.com/gpu`, unless the DeviceClass has that `extendedResourceName`. It also does so under
    Karpenter or GKE's node auto-provisioning, which add no node for a claim by default, unless only DRA
    offers GPUs. It prefers the device plugin if the pod may go to a node that has only that. While its own
    pool has no node it goes by the other nodes, so set this if yours will differ. A target's pod with a claim
    for its GPUs takes DRA."""
    runtime_class_name: ObjectName | None = None
    """For daemon pods, and for engine pods that name none."""
    transport: Literal["auto", "vmm", "ipc", "memfd"] = "auto"
    """How engines map the weights. `auto` is `vmm` with a GPU and `memfd` without. `vmm` is read-only GPU
    memory that a file descriptor owns, and `memfd` is host memory in a sealed file. Both need only the socket
    folder. `ipc` is writable GPU memory that a process owns, with a CUDA context. Use it only where the
    driver cannot export descriptors. Daemon and engine must then share their IPC and PID namespaces. With
    `Pod` placement they get the node's, which needs Pod Security `privileged`."""
    placement: Literal["Pod", "Sidecar"] = Field(
        default="Pod",
        json_schema_extra=rules(("self == oldSelf", "cannot change: make another WeightCache")),
    )
    """Where the daemon runs: in a pod of its own, which outlives engine pods, or in each engine's pod, where
    it outlives the engine's container. It cannot change. A sidecar takes the pod's ports 7480 and 7481, and
    needs limits in `podTemplate.resources` for the pod to stay `Guaranteed`. If a change of a `Sidecar` cache
    restarts the workload, that happens at once, with no trial. Deleting such a cache leaves its pods
    running."""
    pod_template: PodTemplate = Field(default_factory=PodTemplate)
    """Settings for the daemon's pod and container."""
    autotune: Literal["Auto", "Required", "Off"] = Field(default="Auto", json_schema_extra=_also_false)
    """Whether to tune FlashInfer's kernels. `Auto` serves untuned where it cannot, and `Required` does not
    become ready. vLLM and SGLang tune themselves. For other engines the keeper tunes `mm_bf16` on each
    bfloat16 matrix, which needs `flashinfer-python` and the CUDA toolkit in the image. That helps only code
    that calls this function, which transformers does not. It uses FlashInfer's private calls, and has run
    only with 0.7.2.post1."""
    warmup: Warmup = Warmup()
    """What runs between the load and `Ready`."""
    residency: Residency = Residency()
    """How `Auto` components are placed, and when components are parked. Weights on the host count as the
    daemon pod's memory, so the operator raises its request. That needs Kubernetes 1.33, and does not work for
    a running pod with DRA. The first pod is scheduled before the size is known, so set the request yourself
    if nodes are tight. Leave any limit well above it."""

    @field_validator("autotune", mode="before")
    @classmethod
    def _false_is_off(cls, given: object) -> object:
        return "Off" if given is False else given

    @property
    def in_engine_pod(self) -> bool:
        return self.placement == "Sidecar"

    @property
    def dialect(self) -> Dialect | None:
        """For vLLM and SGLang, whose pods start through the launcher."""
        return SERVERS[self.engine.name].dialect if self.engine.name in SERVERS else None

    def has_model_in(self, *schemes: str) -> bool:
        return any(model.startswith(schemes) for model in (self.model, *(at.model for at in self.components)))

    @property
    def uses_host_memory(self) -> bool:
        """For weights that engines run on a GPU."""
        tiers = (self.tier, *(each.tier for each in self.components))
        return self.residency.parks or any(tier != Tier.GPU for tier in tiers)

    @property
    def slots(self) -> int | None:
        """The scheduler counts the host's memory, but nothing else would stop engines overfilling a GPU."""
        is_single = self.gpus or self.in_engine_pod or self.target_ref
        return self.engines_per_replica or (1 if is_single else None)
