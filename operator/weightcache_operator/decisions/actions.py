"""The changes that a decision can ask for."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from weightcache_operator.api.names import Object, ReadOnly
from weightcache_operator.api.spec import Workload
from weightcache_operator.api.status import Status
from weightcache_operator.api.types import WeightCache
from weightcache_operator.decisions.views import EnginePod, Pod, Replica


@dataclass(frozen=True)
class Verdict:
    holds: bool
    reason: str
    message: str


class Write:
    """An action that goes to the API server."""


@dataclass(frozen=True)
class Create(Write):
    body: ReadOnly


@dataclass(frozen=True)
class Ensure(Write):
    """Create it unless it is there, for a kind that the operator does not read."""

    body: ReadOnly


@dataclass(frozen=True)
class EnsureKey(Write):
    """The operator cannot read Secrets, so it makes this one whenever a keeper is about to start."""

    cache: WeightCache


@dataclass(frozen=True)
class Retag(Write):
    """Change a pod's annotations and labels. None removes one."""

    pod: Pod
    annotations: Mapping[str, str | None]
    labels: Mapping[str, str | None] = field(default_factory=dict)


@dataclass(frozen=True)
class Resize(Write):
    """Raise a container's memory request, with no restart."""

    pod: Pod
    container: str
    memory: str


@dataclass(frozen=True)
class Delete(Write):
    body: ReadOnly
    reason: str
    message: str
    # None leaves a pod its own.
    grace_seconds: int | None = None


@dataclass(frozen=True)
class Guard(Write):
    """Keep drains from evicting a daemon pod, or let them."""

    replica: Replica
    is_guarded: bool


@dataclass(frozen=True)
class Restart(Write):
    """Have the workload of these pods replace them, by its own strategy."""

    workload: Workload
    engines: tuple[EnginePod, ...]
    spec_hash: str


@dataclass(frozen=True)
class Remake(Write):
    """Delete an unready pod, for its controller to make again. The webhook then reads the status."""

    engine: EnginePod
    message: str


@dataclass(frozen=True)
class Evict(Write):
    """Within the pod's disruption budget."""

    engine: Pod
    reason: str
    message: str
    grace_seconds: int | None = None


@dataclass(frozen=True)
class Unprotect(Write):
    """Let a deleted claim go."""

    claim: Object


@dataclass(frozen=True)
class Bind(Write):
    engine: EnginePod
    replica: Replica
    hostname: str


@dataclass(frozen=True)
class Start(Write):
    """Lift the gate of a pod that has a keeper of its own."""

    engine: EnginePod
    peers: str


@dataclass(frozen=True)
class SetGate(Write):
    engine: EnginePod
    verdict: Verdict


@dataclass(frozen=True)
class SetStatus(Write):
    cache: WeightCache
    status: Status


@dataclass(frozen=True)
class Wake:
    """Look again, for what no event will announce."""

    seconds: float


Action = Write | Wake


def after(seconds: float, write: Write) -> Action:
    """The write if it is due, and otherwise another look once it is."""
    return Wake(seconds) if seconds > 0 else write
