"""The stored tensors that the cached class leaves unused and another class needs, such as BERT's pooler."""

import copy
import sys
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from typing import Any

import torch

from weightcache.engines.transformers import origins


def for_other_classes(
    model: Any, config: Any, stored: Mapping[str, torch.Tensor], unused: Collection[str]
) -> dict[str, torch.Tensor]:
    """Only a class that the checkpoint fills counts, so a draft head that none loads takes no memory."""
    spare: dict[str, torch.Tensor] = {}
    for other in _blank_relatives(model, config):
        routes, _ = origins.route(other, stored)
        needed = {name: origin for name, origin in routes.items() if origin.key in unused}
        weights = other.state_dict()
        fits = all(
            not origin.conversion and stored[origin.key].shape == weights[name].shape
            for name, origin in needed.items()
        )
        if fits and not origins.lacking(other, origins.with_ties(other, routes)):
            dtypes = origins.loaded_dtypes(other, model.config.dtype)
            for name, origin in needed.items():
                if origin.key not in spare:
                    spare[origin.key] = stored[origin.key].to(dtypes[name])
    return spare


def _blank_relatives(model: Any, config: Any) -> Iterator[Any]:
    for kind in list(vars(sys.modules[type(model).__module__]).values()):
        if (
            isinstance(kind, type)
            and kind is not type(model)
            and getattr(kind, "config_class", None) is type(config)
        ):
            blank = None
            with suppress(Exception), torch.device("meta"):  # not every head suits every config
                blank = kind._from_config(copy.deepcopy(config), dtype=model.config.dtype)  # type: ignore[attr-defined]
            if hasattr(blank, "all_tied_weights_keys"):  # an abstract class has none
                yield blank
