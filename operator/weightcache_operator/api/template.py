"""What a user may set on the daemon's pod. The API server checks the open parts when that pod is made."""

from typing import Annotated, Any

from pydantic import ConfigDict, Field

from weightcache_operator.api.names import GPU_RESOURCE, GROUP, Object
from weightcache_operator.api.records import Record, keyed_by, rules

_NOT_OURS = rules((f"self.all(key, !key.startsWith('{GROUP}/'))", f"keys under {GROUP}/ are the operator's"))
Tags = Annotated[dict[str, str], Field(max_length=64, json_schema_extra=_NOT_OURS)]
Amounts = Annotated[
    dict[str, int | str],
    Field(json_schema_extra=rules((f"!('{GPU_RESOURCE}' in self)", "ask for GPUs with spec.gpus"))),
]


class Named(Record):
    model_config = ConfigDict(extra="allow")

    name: str = Field(min_length=1, max_length=253)


class Resources(Record):
    requests: Amounts = {}
    """Where neither this nor a limit is set, the default is 100m of CPU, and memory for the builders: 256Mi,
    plus 1Gi for each GPU and each further component, or 3Gi with vLLM or SGLang. The operator raises a memory
    request that is too small for weights in the host tier or parked. With `gpus: 0`, add the weights
    yourself."""
    limits: Amounts = {}
    """With `gpus: 0`, the weights count as memory. With `targetRef`, the default is the engine's limits,
    which count against a quota again and cap the default request."""


class Groups(Record):
    run_as_user: int | None = Field(default=None, ge=0, le=(1 << 31) - 1)
    """65532 by default, or with `targetRef` the engine's user. It must be able to read the model."""
    fs_group: int | None = Field(default=None, ge=1, le=(1 << 31) - 1)
    """65532 by default, if there is a `hub.downloadClaim`."""
    supplemental_groups: list[int] | None = None
    """For a volume that only some group can read."""


class PodTemplate(Record):
    labels: Tags = {}
    """For the daemon pod."""
    annotations: Tags = {}
    """For the daemon pod."""
    node_selector: dict[str, str] = {}
    """As in a pod."""
    affinity: Object = {}
    """As in a pod."""
    tolerations: list[dict[str, Any]] = []
    """As in a pod. With GPUs, `nvidia.com/gpu` is tolerated too."""
    priority_class_name: str | None = None
    """As in a pod."""
    service_account_name: str | None = None
    """As in a pod. Its token is not mounted."""
    security_context: Groups | None = None
    """The daemon's user and groups."""
    image_pull_secrets: list[Named] = []
    """As in a pod."""
    volumes: list[Named] = Field(
        default=[],
        max_length=32,
        json_schema_extra=keyed_by("name")
        | rules(
            ("self.all(v, !v.name.startsWith('weightcache-'))", "names weightcache-* are the operator's")
        ),
    )
    """As in a pod."""
    volume_mounts: list[Named] = Field(default=[], max_length=32)
    """For the keeper's container."""
    env: list[Named] = Field(default=[], json_schema_extra=keyed_by("name"))
    """For the keeper's container."""
    resources: Resources | None = None
    """For the keeper's container."""
