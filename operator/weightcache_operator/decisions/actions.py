"""The changes that a decision can ask for."""

from dataclasses import dataclass

from weightcache_operator.api.names import Object
from weightcache_operator.api.types import WeightCache
from weightcache_operator.decisions.snapshot import EnginePod, Replica


@dataclass(frozen=True)
class Verdict:
    holds: bool
    reason: str
    message: str


@dataclass(frozen=True)
class Create:
    body: Object


@dataclass(frozen=True)
class EnsureToken:
    """The operator cannot read Secrets, so it makes this one whenever it makes a daemon pod."""

    cache: WeightCache


@dataclass(frozen=True)
class SetPeers:
    replica: Replica
    peers: str


@dataclass(frozen=True)
class Delete:
    body: Object
    reason: str
    message: str


@dataclass(frozen=True)
class Evict:
    engine: EnginePod
    reason: str
    message: str


@dataclass(frozen=True)
class Bind:
    engine: EnginePod
    replica: Replica


@dataclass(frozen=True)
class SetGate:
    engine: EnginePod
    verdict: Verdict


Action = Create | EnsureToken | SetPeers | Delete | Evict | Bind | SetGate
