"""One rank's load of one model, as an engine has resolved it."""

from __future__ import annotations

import logging
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, ClassVar

import torch

from weightcache.engines.replay.steps import Conventions, Module, OnBuilt, Processing
from weightcache.errors import SettingsError
from weightcache.protocol import messages as pb
from weightcache.protocol.fingerprint import Traits

PROCESS = "process_weights_after_loading"


class RankLoad(ABC):
    engine: ClassVar[str]
    conventions: ClassVar[Conventions]
    # The engine's own, with `revision` and `hf_config`.
    model_config: Any

    @property
    @abstractmethod
    def name(self) -> str: ...

    @property
    @abstractmethod
    def rank(self) -> int:
        """Among those on this node."""

    @property
    @abstractmethod
    def device(self) -> torch.device: ...

    @property
    @abstractmethod
    def draft_role(self) -> str:
        """Tells this model from a rank's other drafts."""

    @property
    @abstractmethod
    def has_independent_draft(self) -> bool:
        """Other kinds of draft, such as EAGLE's, are built around their target."""

    @abstractmethod
    def writers(self) -> Mapping[str, object]:
        """The features that move or change weights, each with whether it is on."""

    @abstractmethod
    def traits(self) -> Traits: ...

    @abstractmethod
    def request(self) -> dict[str, Any]:
        """Call it before the load, which changes the configs."""

    @abstractmethod
    def world(self) -> Any:
        """The engine's group of all the ranks that load together."""

    @abstractmethod
    def reading(self, disk: Mapping[str, Any]) -> RankLoad:
        """With a builder's settings for reading the disk."""

    @abstractmethod
    def from_disk(self) -> Module: ...

    @abstractmethod
    def run(self, on_built: OnBuilt, processing: Processing) -> Module: ...

    @abstractmethod
    def replaying(self, request: Mapping[str, Any]) -> AbstractContextManager[None]:
        """Around a replay of the cache's request. One that fails must leave nothing behind for a fallback."""

    def stated_request(self) -> dict[str, Any]:
        """Less what the engine cannot know without the weight files."""
        return self.request()

    def share_caches(self, manifest: pb.Manifest) -> None:  # noqa: B027
        """Has the engine find what the builder compiled and tuned, where the environment is not enough."""

    @property
    def revision(self) -> str | None:
        return str(self.model_config.revision) if self.model_config.revision else None

    @property
    def log(self) -> logging.Logger:
        """An engine may show only its own loggers."""
        return logging.getLogger(f"{self.engine}.weightcache")

    def check_supported(self) -> None:
        if what := next((name for name, is_on in self.writers().items() if is_on), None):
            raise SettingsError(
                f"{what} moves or changes weights, which the cache shares read-only; turn it off",
                reason="Unsupported",
            )

    def of_all_ranks(self, value: str | None) -> list[str | None]:
        """A collective call."""
        values = [value] * (world := self.world()).world_size
        if len(values) > 1:
            torch.distributed.all_gather_object(values, value, group=world.cpu_group)
        return values


def follow_processing(model: Module, processing: Processing, patches: ExitStack) -> list[Any]:
    """Until `patches` ends, each quantization method processes its layers within `processing`."""
    found = (getattr(layer, "quant_method", None) for layer in model.modules())
    methods = list({id(each): each for each in found if hasattr(each, PROCESS)}.values())
    for method in methods:
        patches.enter_context(_processing_within(method, processing))
    return methods


@contextmanager
def forgotten_on_error(*tables: dict[Any, Any]) -> Iterator[None]:
    """Layers enter themselves in tables, where a second model would clash with them or reuse them."""
    before = [set(table) for table in tables]
    try:
        yield
    except Exception:
        for table, kept in zip(tables, before, strict=True):
            for key in table.keys() - kept:
                del table[key]
        raise


@contextmanager
def _processing_within(method: Any, processing: Processing) -> Iterator[None]:
    process = getattr(method, PROCESS)

    def wrapped(layer: Module, *arguments: Any, **options: Any) -> None:
        with processing(layer):
            process(layer, *arguments, **options)

    setattr(method, PROCESS, wrapped)
    try:
        yield
    finally:
        delattr(method, PROCESS)
