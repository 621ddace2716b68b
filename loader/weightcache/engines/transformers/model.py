"""Builds a transformers model around attached tensors.

The model is made on the meta device and then given the tensors. transformers' own loader would
first reserve the model's size again on the GPU.
"""

from __future__ import annotations

import copy
import json
import logging
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import torch
import transformers

from weightcache.checkpoint.files import GENERATION_FILE
from weightcache.checkpoint.identity import Match
from weightcache.client.attachment import Attachment, fill
from weightcache.engines.transformers import choice, origins, ranks
from weightcache.engines.transformers.request import CONFIG_OPTIONS, FETCH_OPTIONS, KERNEL_OPTIONS, Request
from weightcache.errors import CacheMissError
from weightcache.memory.host_tier import Offload
from weightcache.memory.slots import dtype_name, slots
from weightcache.protocol import messages as pb
from weightcache.protocol.fingerprint import HUB_SCHEME, Traits, split_hub_name

log = logging.getLogger("weightcache")


def complete(model: Any, request: Request, found: Match, attachment: Attachment, offload: Offload) -> Any:
    """Give a blank model its tensors."""
    _check_device(request.options.get("device_map"), attachment.runs_on)
    if request.parallel:
        model = ranks.distribute(model, request.parallel, attachment.runs_on)
    cached_class = attachment.manifest.engine_data["class"]
    try:
        is_same = type(model).__name__ == cached_class
        fill(model, attachment, offload, partial(_tensors_for, model, attachment, is_same))
    except CacheMissError as error:
        raise CacheMissError(f"{error}; use the cached {cached_class}") from None
    _mark_loaded(model)
    if model.can_generate():
        model.generation_config = _generation_config(model.generation_config, request, found, attachment)
        if request.options.get("trust_remote_code") and request.wanted.model:
            _adopt_own_generate(model, request)
    return model.eval()


def load_from_disk(model_class: Any, model: str, options: Mapping[str, Any]) -> Any:
    if model.startswith(HUB_SCHEME):
        model, revision = split_hub_name(model)
        options = {"revision": revision or "main", **options}
    return model_class.from_pretrained(model, **options)


def blank_model(request: Request, manifest: pb.Manifest) -> Any:
    model_class, traits = request.model_class, Traits.of(manifest.fingerprint)
    source, settings = manifest.fingerprint.source, json.loads(manifest.engine_data["config"])
    name = request.wanted.model or source.names[0]
    options = {"dtype": getattr(torch, str(traits.dtype)), **request.pick(KERNEL_OPTIONS)}
    if traits.code_digest and request.is_auto:
        name = split_hub_name(name)[0] if name.startswith(HUB_SCHEME) else name
        code = _code_options(request, source.revisions[:])
        config_class = type(transformers.AutoConfig.from_pretrained(name, **code))
        options |= {"trust_remote_code": True, "code_revision": code["revision"]}
    elif (part := request.part_of(settings)) is None:
        raise CacheMissError(
            f"{model_class.__name__} cannot hold a {settings['model_type']} model; use another class"
        )
    elif request.is_auto:
        config_class = transformers.CONFIG_MAPPING[settings["model_type"]]
        options["trust_remote_code"] = False
    else:
        config_class, settings = model_class.config_class, part
    if request.config is not None:
        config = copy.deepcopy(request.config)
    else:  # a config that has been read does not show which kernels its file asked for
        asked = {
            key: value for key, value in (traits.config or {}).items() if key.lstrip("_") in KERNEL_OPTIONS
        }
        config = config_class.from_dict(settings | asked)
    config.update(request.pick(CONFIG_OPTIONS))
    config.name_or_path = name
    with torch.device("meta"):
        model = (model_class.from_config if request.is_auto else model_class._from_config)(config, **options)
    model.name_or_path = model.config.name_or_path = name  # it may have taken a part of the config
    return model


def _tensors_for(model: Any, attachment: Attachment, is_same: bool) -> dict[str, torch.Tensor]:
    tensors = dict(attachment.tensors) if is_same else _rerouted(model, attachment)
    return _initialised(model, tensors, attachment.runs_on) | tensors


def _rerouted(model: Any, attachment: Attachment) -> dict[str, torch.Tensor]:
    """Another class's tensors, under this one's names."""
    cached = origins.decode(attachment.tensors, attachment.manifest.engine_data.get("origins", "{}"))
    routes, _ = origins.route(model, {origin.key for origin in cached})
    found = {name: attachment.tensors[cached[origin]] for name, origin in routes.items() if origin in cached}
    for name, dtype in origins.loaded_dtypes(model, model.config.dtype).items():
        if name in found and found[name].dtype != dtype:
            raise CacheMissError(
                f"{type(model).__name__} needs {name} as {dtype_name(dtype)}, "
                f"and the cache has it as {dtype_name(found[name].dtype)}"
            )
    return origins.with_ties(model, found)


def _initialised(model: Any, given: Mapping[str, Any], device: torch.device) -> dict[str, torch.Tensor]:
    """Private values for the rest, made as a load from disk makes them."""
    absent = [slot for slot in slots(model) if slot.name not in given and not slot.is_attribute]
    if not absent or origins.lacking(model, given):  # the latter is then refused by name
        return {}
    for slot in slots(model):
        slot.tensor._is_hf_initialized = True  # type: ignore[attr-defined]
    for slot in absent:
        blank = torch.zeros(slot.tensor.shape, dtype=slot.tensor.dtype, device="cpu")
        is_parameter = isinstance(slot.tensor, torch.nn.Parameter)
        setattr(slot.module, slot.attribute, torch.nn.Parameter(blank) if is_parameter else blank)
        if is_parameter and origins.TRAINING_ONLY.search(slot.name):
            log.warning("the checkpoint lacks %s, which is newly initialised", slot.name)
    model.initialize_weights()
    made = (slot for slot in slots(model) if slot.name not in given and not slot.tensor.is_meta)
    return {slot.name: slot.tensor.detach().to(device) for slot in made}


def _mark_loaded(model: Any) -> None:
    """As a load from disk does. Otherwise a model that wraps this one would initialise it again."""
    for module in model.modules():
        for each in (module, *module._parameters.values(), *module._buffers.values()):
            if each is not None:
                vars(each)["_is_hf_initialized"] = True


def _code_options(request: Request, revisions: list[str]) -> dict[str, Any]:
    """The keeper sends no code. It comes from the engine's own copy of the model, or the cached commit."""
    if not (request.options.get("trust_remote_code") and request.wanted.model):
        raise CacheMissError("the cached model has code of its own; name it, and pass trust_remote_code=True")
    revision = revisions[-1] if revisions else None
    return {"trust_remote_code": True, "revision": revision, **request.pick(FETCH_OPTIONS | {"subfolder"})}


def _generation_config(default: Any, request: Request, found: Match, attachment: Attachment) -> Any:
    """It shapes no tensor, so a copy of the model may have its own."""
    kind = type(default)
    if given := request.options.get("generation_config"):
        return kind.from_dict(given.to_dict())
    settings = None
    if found.folder and (found.folder / GENERATION_FILE).exists():
        settings = choice.generation_settings(found.folder)
    elif not found.is_whole and (text := attachment.manifest.engine_data.get("generation_config")):
        settings = json.loads(text)
    if settings is None:
        is_usual = kind is transformers.GenerationConfig
        return kind.from_model_config(dict(attachment.traits.config or {})) if is_usual else default
    # An Auto class has used them up by then.
    return kind.from_dict(settings, **({} if request.is_auto else request.config_values))


def _adopt_own_generate(model: Any, request: Request) -> None:
    name, revision = str(request.wanted.model), request.wanted.revision
    if name.startswith(HUB_SCHEME):
        name, revision = split_hub_name(name)
    with suppress(OSError, ValueError):  # it has none, or goes by a name that only the keeper knows
        own = model.load_custom_generate(name, **_code_options(request, [revision or "main"]))
        model.generate = partial(own, model=model)


def _check_device(device_map: Any, cached: torch.device) -> None:
    for place in device_map.values() if isinstance(device_map, Mapping) else [device_map]:
        if place not in (None, "auto", cached.type, cached.index) and str(place) != str(cached):
            raise CacheMissError(f"device_map asks for {place} and the weights are on {cached}; drop it")
