"""What the keeper, its builders, the launcher and admission ask of an engine that is a server."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Protocol

from weightcache.engines.dialect import Dialect
from weightcache.engines.options import Options
from weightcache.protocol import messages as pb

_RECIPE = "recipe"  # a key of a manifest's engine_data


@dataclass(frozen=True)
class Recipe:
    """How a builder started the engine. An engine that follows it finds everything compiled and tuned."""

    # A folder, or a hub name and its commit.
    model: str
    revision: str | None
    arguments: Sequence[str]
    gpus: Sequence[str]

    @classmethod
    def of(cls, manifest: pb.Manifest) -> Recipe | None:
        text = manifest.engine_data.get(_RECIPE)
        return cls(**json.loads(text)) if text else None

    def store(self, manifest: pb.Manifest) -> None:
        manifest.engine_data[_RECIPE] = json.dumps(asdict(self))


@dataclass(frozen=True)
class BuilderStart:
    """One start of the engine by a builder."""

    recipe: Recipe
    folder: Path
    # Where its HTTP server listens, on the first node.
    socket: Path
    autotune: bool
    nodes: int
    node_rank: int
    leader_host: str
    # The branch, tag or commit that led to the recipe's commit.
    written_revision: str | None = None


@dataclass(frozen=True)
class Launch:
    words: Sequence[str]
    environment: Mapping[str, str]


@dataclass(frozen=True)
class Supervision:
    """What `weightcache run` asks of a server that can replace its own core, and lends it."""

    wants_standby: bool
    max_crashes: int
    # Takes a child's work. Each call of the result forks one from this moment's state, with a line to it.
    open_nursery: Callable[[Callable[[Connection], None]], Callable[[], Connection]]


# Posts JSON to a path of the engine's server, or else gets it, with more headers. None if it is not there.
Post = Callable[[str, Mapping[str, Any] | None, Mapping[str, str]], Any]


class ServerEngine(Protocol):
    dialect: Dialect

    def preloads(self) -> list[str]:
        """What `weightcache run` imports by default, only to save time."""

    def settle(self, given: Options) -> Options:
        """The builder's arguments. Raises SettingsError for any that it cannot follow."""

    def building(self, start: BuilderStart) -> Launch: ...

    def disk_options(self, recipe: Recipe) -> Mapping[str, Any]:
        """What a builder's ranks must know to load as the arguments ask."""

    def answers(self, recipe: Recipe, post: Post) -> list[list[float]]:
        """To fixed prompts, each as numbers that follow from the whole model."""

    def attaching(self, written: Options, resolved: Options, manifest: pb.Manifest, fallback: bool) -> Launch:
        """An engine's arguments, made to attach. `resolved` includes those that it reads from a file."""

    def loading(self, written: Options) -> Launch:
        """An engine's arguments, made to load from disk."""

    def asks_for_fallback(self, options: Options) -> bool:
        """Whether the engine's own arguments allow a load from disk after a miss."""

    def why_no_standby(self, options: Options) -> str | None:
        """What in these arguments rules a standby out. The resolved settings can show more."""

    def can_borrow(self, options: Options) -> bool:
        """Whether with these arguments it asks an engine that fills its GPU to make room."""

    def forked_module(self, program: Sequence[str]) -> str:
        """The module that does what these first words of a command do."""

    def ready_to_fork(self, supervision: Supervision | None) -> None:
        """In `weightcache run`. With `supervision`, the servers that it forks may outlive their cores."""
