"""What an engine is given, and what it hands back: runs of bytes, and the tensors that view them."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from weightcache.checkpoint.checkpoint import Checkpoint
from weightcache.errors import SettingsError
from weightcache.memory.digests import Span
from weightcache.protocol.fingerprint import Traits


@dataclass(frozen=True)
class Choices:
    """The part of a component's resolved settings that an engine follows."""

    engine: str
    path: str
    variant: str
    # None keeps the model's own.
    dtype: str | None
    writable: tuple[str, ...]
    trust_remote_code: bool
    # One for each rank.
    devices: tuple[str, ...]


@dataclass(frozen=True)
class Job:
    choices: Choices
    checkpoint: Checkpoint
    rank: int
    # A file through which the ranks find each other.
    rendezvous: str


@dataclass(frozen=True)
class View:
    name: str
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    # In bytes from the start of the extent.
    offset: int = 0


@dataclass(frozen=True)
class Extent:
    """Bytes that stay together. Tied tensors are several views of one extent."""

    span: Span
    views: tuple[View, ...]
    writable: bool = False
    # How far past an aligned place it must start, for views of wider types to be aligned.
    lead: int = 0


@dataclass(frozen=True)
class Weights:
    extents: tuple[Extent, ...]
    traits: Traits
    engine_data: Mapping[str, str] = field(default_factory=dict)


def matching(patterns: Iterable[str], names: Collection[str]) -> set[str]:
    """The tensors that are declared writable. A typo here would crash an engine later."""
    found = set()
    for pattern in patterns:
        if not (matches := {name for name in names if name == pattern or fnmatchcase(name, pattern)}):
            raise SettingsError(
                f"the writable pattern {pattern!r} matches no tensor, such as {min(names)}; mend or drop it"
            )
        found |= matches
    return found
