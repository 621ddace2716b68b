"""The part of a spec that shapes a pod, and that cannot change once the pod is admitted."""

from dataclasses import dataclass

from weightcache_operator.api import names
from weightcache_operator.api.asked import digest_of
from weightcache_operator.api.core import PodBody
from weightcache_operator.api.spec import Access, Naming, Spec
from weightcache_operator.pods.gpus import BY_UUID, Handover
from weightcache_operator.pods.parts import add_once

_CHANGED_IN_PLACE = {"replicas", "engines_per_replica", "retain_seconds"}
_REPEATED_BY_ENGINES = {"model", "engine", "gpus", "nodes"}


def spec_hash(spec: Spec) -> str:
    """Of the user's choices alone, so that neither a new operator nor a new default restarts a daemon."""
    untagged = spec.pod_template.model_copy(update={"labels": {}, "annotations": {}})
    return _hash(spec.model_copy(update={"pod_template": untagged}))


def served(spec: Spec) -> str:
    return digest_of(spec.model_dump(mode="json", include=_REPEATED_BY_ENGINES, exclude_defaults=True))


def current_hashes(spec: Spec) -> set[str]:
    """On a pod that release 0.1.0 made, the hash covers the labels and annotations too."""
    return {spec_hash(spec), _hash(spec)}


def _hash(spec: Spec) -> str:
    chosen = spec.model_dump(mode="json", exclude=_CHANGED_IN_PLACE, exclude_defaults=True)
    return digest_of(chosen | ({"target_ref": True} if spec.target_ref else {}))


@dataclass(frozen=True)
class Wiring:
    # None for host memory.
    access: Access | None
    host_namespaces: bool = False
    runtime_class: str | None = None
    # The hash of the spec that a keeper in the engine's own pod runs.
    sidecar: str | None = None
    # For vLLM and SGLang.
    engine: str | None = None
    has_target: bool = False
    # For engine pods alone. A daemon pod gets its GPUs as any pod does.
    handover: Handover = BY_UUID

    @classmethod
    def of(cls, spec: Spec, access: Access | None, handover: Handover = BY_UUID) -> "Wiring":
        return cls(
            access if spec.gpus else None,
            host_namespaces=spec.transport == "ipc" and not spec.in_engine_pod,
            runtime_class=spec.runtime_class_name,
            sidecar=spec_hash(spec) if spec.in_engine_pod else None,
            engine=spec.dialect.name if spec.dialect else None,
            has_target=spec.target_ref is not None,
            handover=handover if spec.gpus else BY_UUID,
        )

    @property
    def possible(self) -> bool:
        if self.sidecar:
            return self.handover.naming is not Naming.NRI
        return self.access is not Access.SAME_CONTAINER

    def __str__(self) -> str:
        parts = [
            self.access or "host memory",
            self.host_namespaces and "host namespaces",
            self.runtime_class and f"runtime class {self.runtime_class}",
            self.sidecar and f"sidecar {self.sidecar}",
            self.engine,
            self.has_target and "a target",
            self.handover.naming is not Naming.UUID and self.handover.naming,
            self.handover.runtime_class,
        ]
        return ", ".join(part for part in parts if isinstance(part, str))

    def apply_to(self, pod: PodBody) -> None:
        spec = pod["spec"]
        if self.access:
            pod["metadata"]["annotations"][names.ACCESS_ANNOTATION] = self.access.value
            add_once(spec.setdefault("tolerations", []), names.GPU_TOLERATION)
        if self.engine:
            pod["metadata"]["annotations"][names.ENGINE_ANNOTATION] = self.engine
        if self.host_namespaces:
            spec |= {"hostIPC": True, "hostPID": True}
            # The API server refuses it beside hostPID, and the host's namespace is shared too.
            spec.pop("shareProcessNamespace", None)
        if self.runtime_class:
            spec.setdefault("runtimeClassName", self.runtime_class)
