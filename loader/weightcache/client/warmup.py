"""What a warm-up function is given."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from weightcache.client.attachment import Attachment
from weightcache.engines.transformers.pretrained import for_warm_up
from weightcache.memory.host_tier import Offload


@dataclass(frozen=True)
class WarmUpRequest:
    """What a warm-up function is given. It must not call `attach`, which would wait for it.

    A component's ranks run it at the same time, in one process group. Components take turns.
    """

    # One rank of one component. Its tensors must not be written to.
    cache: Attachment
    component: str
    rank: int
    # With more than one, torch's default process group joins them.
    ranks: int
    # The most tokens that engines put through the model at once.
    max_tokens: int
    # What to run, in a unit of the function's choosing, in which memory grows about linearly.
    size: int = 0
    # This rank of every component that is resident, by name, for a function that runs them together.
    caches: Mapping[str, Attachment] = field(default_factory=dict)

    def model(self, model_class: Any, *, offload: Offload = "layers", **options: Any) -> Any:
        """The transformers model on these weights, as `from_pretrained` will give it to engines."""
        return for_warm_up(self.cache, self.ranks, model_class, offload, options)
