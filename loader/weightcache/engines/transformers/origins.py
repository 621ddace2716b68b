"""Where in a checkpoint each weight of a transformers model comes from.

Two classes name their weights differently, and may convert them differently. A cached tensor serves another
class only if transformers would make both from the same stored tensors, in the same way.
"""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from weightcache.memory.slots import slots

# Only masked pre-training or a batch norm's update reads these, so published checkpoints often lack them.
TRAINING_ONLY = re.compile(r"(^|\.)(\w*mask\w*|num_batches_tracked)$")


class Origin(NamedTuple):
    # The first of the stored tensors that it is made of.
    key: str
    conversion: str = ""


def route(model: Any, keys: Iterable[str]) -> tuple[dict[str, Origin], set[str]]:
    """The origin of each weight that these keys fill, and the keys that fill none."""
    weights, mapping = model.state_dict(), get_model_conversion_mapping(model)
    renamings = [each for each in mapping if isinstance(each, loading.WeightRenaming)]
    converters = [each for each in mapping if isinstance(each, loading.WeightConverter)]
    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
    found: dict[str, Origin] = {}
    unused = set()
    for key in sorted(keys, key=loading.dot_natural_key):
        name, pattern = loading.rename_source_key(
            key, renamings, converters, model.base_model_prefix, weights
        )
        if name not in weights and key in weights:
            name, pattern = loading.rename_source_key(key, [], [], model.base_model_prefix, weights)
        if name not in weights:
            unused.add(key)
        elif pattern is None:
            found.setdefault(name, Origin(key))
        elif name not in found:
            converter = by_pattern[pattern]
            steps = [(type(each).__name__, vars(each)) for each in converter.operations]
            for place, target in enumerate(converter.target_patterns):
                conversion = f"{converter.source_patterns} {steps} {place}"
                found[name.replace(converter.target_patterns[0], target)] = Origin(key, conversion)
    return found, unused


def with_ties(model: Any, found: Mapping[str, Any]) -> dict[str, Any]:
    """A checkpoint may hold any one of the weights that are tied together."""
    ties = model.all_tied_weights_keys.items()
    completed = {source: found[target] for target, source in ties if target in found} | dict(found)
    return {target: completed[source] for target, source in ties if source in completed} | completed


def lacking(model: Any, names: Collection[str]) -> list[str]:
    """The weights that are not among `names`, and that the model cannot do without."""
    optional = [TRAINING_ONLY, *map(re.compile, model._keys_to_ignore_on_load_missing or ())]
    absent = (slot.name for slot in slots(model) if slot.is_weight and slot.name not in names)
    return [name for name in absent if not any(pattern.search(name) for pattern in optional)]


def loaded_dtypes(model: Any, dtype: torch.dtype) -> dict[str, torch.dtype]:
    """For a blank model, whose weights do not show yet which of them a load keeps wider."""
    plan = model._get_dtype_plan(dtype) if hasattr(model, "_get_dtype_plan") else model.dtype_plan
    patterns = {re.compile(pattern.replace("*", ".*")): wider for pattern, wider in plan.items()}
    return {
        name: next((wider for pattern, wider in patterns.items() if pattern.search(name)), weight.dtype)
        for name, weight in model.state_dict().items()
    }


def encode(names: Iterable[str], found: Mapping[str, Origin]) -> str:
    """Leaves out what is stored under its own name, which is nearly all."""
    return json.dumps({name: found.get(name) for name in names if found.get(name) != Origin(name)})


def decode(names: Iterable[str], text: str) -> dict[Origin, str]:
    """The cached tensors' names, by origin."""
    others = json.loads(text)
    return {Origin(*origin): name for name in names if (origin := others.get(name, [name]))}
