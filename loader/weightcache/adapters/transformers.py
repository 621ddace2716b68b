"""Builds a transformers model around attached tensors.

The model is made on the meta device and then given the tensors. transformers' own loader would
first reserve the model's size again on the GPU.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from weightcache.adapters.slots import dtype_name, slots
from weightcache.attachment import Attachment
from weightcache.errors import CacheMissError
from weightcache.protocol.fingerprint import HUB_SCHEME, Wanted, split_hub_name

ENGINE = "transformers"

# Options that say how to fetch files, of which there are none to fetch.
_FETCH_OPTIONS = frozenset(
    {"cache_dir", "local_files_only", "low_cpu_mem_usage", "proxies", "token", "trust_remote_code"}
    | {"use_safetensors", "weights_only"}
)
# Options that change how the model runs, and none of its tensors.
_KERNEL_OPTIONS = frozenset({"attn_implementation", "experts_implementation"})
_CONFIG_OPTIONS = frozenset({"output_attentions", "output_hidden_states", "return_dict", "use_cache"})
_UNSET = {"force_download": False, "ignore_mismatched_sizes": False, "subfolder": ""}
_CHECKED_OPTIONS = frozenset({"device_map", "dtype", "revision", "torch_dtype"})


@dataclass(frozen=True)
class Request:
    wanted: Wanted
    options: Mapping[str, Any]

    @classmethod
    def parse(cls, model: str | None, options: Mapping[str, Any]) -> Request:
        given = {name: value for name, value in options.items() if value not in (None, _UNSET.get(name))}
        if others := given.keys() - _FETCH_OPTIONS - _KERNEL_OPTIONS - _CONFIG_OPTIONS - _CHECKED_OPTIONS:
            raise CacheMissError(
                f"the cached weights were loaded without {', '.join(sorted(others))}, which may change "
                "them; drop that, or pass fallback=True"
            )
        dtype = given.get("dtype", given.get("torch_dtype", "auto"))
        wanted = Wanted(
            engine=ENGINE,
            engine_version=transformers.__version__,
            model=model,
            revision=given.get("revision"),
            dtype=None if dtype == "auto" else dtype_name(getattr(torch, str(dtype), dtype)),
        )
        return cls(wanted, given)

    def pick(self, names: frozenset[str]) -> dict[str, Any]:
        return {name: value for name, value in self.options.items() if name in names}


def describe(model: transformers.PreTrainedModel) -> dict[str, str]:
    """The manifest's engine data: all that `build` needs beside the tensors."""
    data = {"class": type(model).__name__, "config": json.dumps(model.config.to_dict())}
    if model.can_generate():
        data["generation_config"] = json.dumps(model.generation_config.to_dict())
    return data


def build(model_class: Any, request: Request, attachment: Attachment) -> Any:
    _check_device(request.options.get("device_map"), attachment.device)
    manifest = attachment.manifest
    settings = json.loads(manifest.engine_data["config"])
    config = transformers.CONFIG_MAPPING[settings["model_type"]].from_dict(settings)
    config.update(request.pick(_CONFIG_OPTIONS))
    config.name_or_path = request.wanted.model or manifest.fingerprint.names[0]
    with torch.device("meta"):
        model = _constructor(model_class, config)(
            config, dtype=getattr(torch, manifest.fingerprint.dtype), **request.pick(_KERNEL_OPTIONS)
        )
    _assign(model, attachment)
    if model.can_generate() and "generation_config" in manifest.engine_data:
        generation = json.loads(manifest.engine_data["generation_config"])
        model.generation_config = model.generation_config.from_dict(generation)
    return model.eval()


def load_from_disk(model_class: Any, model: str, options: Mapping[str, Any]) -> Any:
    if model.startswith(HUB_SCHEME):
        model, revision = split_hub_name(model)
        options = {"revision": revision or "main", **options}
    return model_class.from_pretrained(model, **options)


def _constructor(model_class: Any, config: transformers.PreTrainedConfig) -> Any:
    if type(config) in getattr(model_class, "_model_mapping", ()):  # an Auto class
        return model_class.from_config
    if isinstance(config, getattr(model_class, "config_class", None) or ()):
        return model_class._from_config
    raise CacheMissError(f"{model_class.__name__} cannot hold a {config.model_type} model; use another class")


def _check_device(device_map: Any, cached: torch.device) -> None:
    for place in device_map.values() if isinstance(device_map, Mapping) else [device_map]:
        if place not in (None, "auto", cached.type, cached.index) and str(place) != str(cached):
            raise CacheMissError(f"device_map asks for {place} and the weights are on {cached}; drop it")


def _assign(model: Any, attachment: Attachment) -> None:
    tensors, cached_class = attachment.tensors, attachment.manifest.engine_data["class"]
    parameters: dict[tuple[Any, ...], torch.nn.Parameter] = {}
    for slot in list(slots(model)):
        # A base model, such as AutoModel's, is found under a prefix in a model with a head.
        tensor = tensors.get(slot.name, tensors.get(f"{model.base_model_prefix}.{slot.name}"))
        if tensor is None and slot.attribute in vars(slot.module):
            continue  # a plain attribute that a load from disk leaves unset too
        if tensor is None or (slot.is_weight and tensor.shape != slot.tensor.shape):
            raise CacheMissError(
                f"{type(model).__name__} needs {slot.name} of shape {list(slot.tensor.shape)}, which the "
                f"cached {cached_class} lacks; use that class"
            )
        if isinstance(slot.tensor, torch.nn.Parameter):
            tie = tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
            tensor = parameters.setdefault(tie, torch.nn.Parameter(tensor, requires_grad=False))
        elif not slot.is_weight:
            tensor = tensor.clone()
        setattr(slot.module, slot.attribute, tensor)
