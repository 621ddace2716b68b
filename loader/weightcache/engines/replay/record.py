"""What a load did to a model, beyond filling its weights."""

from __future__ import annotations

import base64
import json
import zlib
from dataclasses import dataclass, field
from typing import Any

from weightcache.engines.replay.state import State, Value


@dataclass(frozen=True)
class LoadRecord:
    # All in the engine's settings that bears on the weights, as JSON values.
    request: dict[str, Any]
    # Each module's class and each parameter's form, before the load.
    layers: dict[str, str]
    # The classes and switches of the kernels, which lay weights out in their own ways.
    kernels: dict[str, str]
    # What reading the checkpoint changed.
    loaded: State
    # Before the proof, all that the load changed. After it, only what a replay does not arrive at by itself.
    final: State
    # Parameters for which the checkpoint has no values, and which the engine is about to drop.
    unloaded: list[str]
    # The tensors that a replay makes after the model is built. The proof has seen to each.
    derived: list[str] = field(default_factory=list)
    # For the engine to tell whether files other than the cache's own checkpoint are still the same.
    sources: list[Any] = field(default_factory=list)

    def encode(self) -> str:
        return base64.b64encode(zlib.compress(json.dumps(vars(self)).encode())).decode()

    @classmethod
    def decode(cls, text: str) -> LoadRecord:
        fields = json.loads(zlib.decompress(base64.b64decode(text)))
        for name in ("loaded", "final"):
            fields[name] = {path: Value(*value) for path, value in fields[name].items()}
        return cls(**fields)
