"""Builds a transformers model around attached tensors.

The model is made on the meta device and then given the tensors. transformers' own loader would
first reserve the model's size again on the GPU.
"""

from __future__ import annotations

import copy
import json
import os
from collections.abc import Mapping
from typing import Any

import torch
import transformers

from weightcache import identity
from weightcache.adapters import ranks
from weightcache.adapters.request import CONFIG_OPTIONS, FETCH_OPTIONS, KERNEL_OPTIONS, Request
from weightcache.attachment import Attachment, fill
from weightcache.checkpoints.files import GENERATION_FILE, read_json
from weightcache.errors import CacheMissError
from weightcache.offload import Offload
from weightcache.protocol import messages as pb
from weightcache.protocol.fingerprint import HUB_SCHEME, Traits, split_hub_name


def describe(model: transformers.PreTrainedModel, own_dtype: str, has_adapter: bool) -> dict[str, str]:
    """The manifest's engine data: all that a model needs beside the tensors."""
    config = {key: value for key, value in model.config.to_dict().items() if key != "distributed_config"}
    data = {"class": type(model).__name__, "config": json.dumps(config), "own_dtype": own_dtype}
    if has_adapter:
        data["has_adapter"] = "true"
    if model.can_generate():
        data["generation_config"] = json.dumps(model.generation_config.to_dict())
    return data


def complete(model: Any, request: Request, attachment: Attachment, offload: Offload) -> Any:
    """Give a blank model its tensors."""
    _check_device(request.options.get("device_map"), attachment.runs_on)
    if request.parallel:
        model = ranks.distribute(model, request.parallel, attachment.runs_on)
    try:
        # A base model, such as AutoModel's, is found under a prefix in a model with a head.
        fill(model, attachment, offload, prefix=model.base_model_prefix)
    except CacheMissError as error:
        raise CacheMissError(f"{error}; use the cached {attachment.manifest.engine_data['class']}") from None
    if model.can_generate() and (generation := _generation_config(request, attachment)) is not None:
        model.generation_config = model.generation_config.from_dict(generation)
    return model.eval()


def load_from_disk(model_class: Any, model: str, options: Mapping[str, Any]) -> Any:
    if model.startswith(HUB_SCHEME):
        model, revision = split_hub_name(model)
        options = {"revision": revision or "main", **options}
    return model_class.from_pretrained(model, **options)


def blank_model(model_class: Any, request: Request, manifest: pb.Manifest) -> Any:
    traits = Traits.of(manifest.fingerprint)
    source, settings = manifest.fingerprint.source, json.loads(manifest.engine_data["config"])
    name = request.wanted.model or source.names[0]
    options = {"dtype": getattr(torch, str(traits.dtype)), **request.pick(KERNEL_OPTIONS)}
    is_auto = hasattr(model_class, "_model_mapping")
    config_class = getattr(model_class, "config_class", None)
    if traits.code_digest and is_auto:
        name = split_hub_name(name)[0] if name.startswith(HUB_SCHEME) else name
        code = _code_options(request, source.revisions[:])
        config_class = type(transformers.AutoConfig.from_pretrained(name, **code))
        options |= {"trust_remote_code": True, "code_revision": code["revision"]}
    elif is_auto:
        config_class = transformers.CONFIG_MAPPING[settings["model_type"]]
        config_class = config_class if config_class in model_class._model_mapping else None
        options["trust_remote_code"] = False
    if config_class is None or config_class.model_type != settings["model_type"]:
        raise CacheMissError(
            f"{model_class.__name__} cannot hold a {settings['model_type']} model; use another class"
        )
    if request.config is not None:
        config = copy.deepcopy(request.config)
    else:  # a loaded config does not show which kernels its file asked for
        asked = {
            key: value for key, value in (traits.config or {}).items() if key.lstrip("_") in KERNEL_OPTIONS
        }
        config = config_class.from_dict(settings | asked)
    config.update(request.pick(CONFIG_OPTIONS))
    config.name_or_path = name
    with torch.device("meta"):
        return (model_class.from_config if is_auto else model_class._from_config)(config, **options)


def _code_options(request: Request, revisions: list[str]) -> dict[str, Any]:
    """The keeper sends no code. It comes from the engine's own copy of the model, or the cached commit."""
    if not (request.options.get("trust_remote_code") and request.wanted.model):
        raise CacheMissError("the cached model has code of its own; name it, and pass trust_remote_code=True")
    revision = revisions[-1] if revisions else None
    return {"trust_remote_code": True, "revision": revision, **request.pick(FETCH_OPTIONS)}


def _generation_config(request: Request, attachment: Attachment) -> Any:
    """It shapes no tensor, so a copy of the model may have its own."""
    if given := request.options.get("generation_config"):
        return given.to_dict()
    is_own = identity.has_own_files(request.wanted, attachment.manifest.fingerprint.source)
    if (is_own or os.path.isdir(request.wanted.model or "")) and (own := request.own_file(GENERATION_FILE)):
        return read_json(own)
    if is_own:
        config = dict(attachment.traits.config or {})
        return transformers.GenerationConfig.from_model_config(config).to_dict()
    return json.loads(attachment.manifest.engine_data.get("generation_config", "null"))


def _check_device(device_map: Any, cached: torch.device) -> None:
    for place in device_map.values() if isinstance(device_map, Mapping) else [device_map]:
        if place not in (None, "auto", cached.type, cached.index) and str(place) != str(cached):
            raise CacheMissError(f"device_map asks for {place} and the weights are on {cached}; drop it")
