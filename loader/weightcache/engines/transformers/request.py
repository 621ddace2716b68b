"""What the arguments of a transformers `from_pretrained` call ask of the cache."""

from __future__ import annotations

import copy
import inspect
import json
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.utils import import_utils

from weightcache.checkpoint import identity
from weightcache.checkpoint.files import ADAPTER_FILE
from weightcache.checkpoint.hub import Lookup
from weightcache.engines.transformers import choice, ranks
from weightcache.memory.slots import dtype_name
from weightcache.protocol import messages as pb
from weightcache.protocol.fingerprint import Traits, Wanted, as_json_value, compare, phrase

ENGINE = "transformers"

# Options that say how to fetch files.
FETCH_OPTIONS = frozenset({"cache_dir", "local_files_only", "proxies", "token"})
# Options that change how the model runs, and none of its tensors.
KERNEL_OPTIONS = frozenset({"attn_implementation", "experts_implementation"})
CONFIG_OPTIONS = frozenset({"output_attentions", "output_hidden_states", "return_dict", "use_cache"})
_UNDERSTOOD = frozenset(
    {"low_cpu_mem_usage", "use_safetensors", "weights_only", "trust_remote_code", "generation_config"}
    | {"config", "device_map", "dtype", "quantization_config", "revision", "torch_dtype"}
    | {"distributed_config", "tp_plan", "tp_size", "subfolder", "variant"}
    | FETCH_OPTIONS
    | KERNEL_OPTIONS
    | CONFIG_OPTIONS
)
_UNSET = {"force_download": False, "ignore_mismatched_sizes": False, "use_kernels": False}
# A load overwrites these, or they are compared as traits.
_NOT_COMPARED = CONFIG_OPTIONS | {"architectures", "distributed_config", "dtype"}


@dataclass(frozen=True)
class Request:
    model_class: Any
    wanted: Wanted
    options: Mapping[str, Any]
    # The `config` option, loaded if it was a path.
    config: Any
    # A DistributedConfig, where there is more than one rank.
    parallel: Any

    @classmethod
    def parse(cls, model_class: Any, model: str | None, options: Mapping[str, Any]) -> Request:
        given = {
            name: value
            for name, value in options.items()
            if (value != _UNSET.get(name, ...) if value is not None else not _is_own(model_class, name))
        }
        is_auto = _is_auto(model_class)
        if is_auto and isinstance(given.get("config"), str | os.PathLike):
            del given["config"]  # an Auto class reads the model's own all the same
        if isinstance(config := given.get("config"), str | os.PathLike):
            place = {name: given[name] for name in given.keys() & {*FETCH_OPTIONS, "revision", "subfolder"}}
            trusted = bool(given.get("trust_remote_code"))
            config = transformers.AutoConfig.from_pretrained(config, trust_remote_code=trusted, **place)
        dtype = given.get("dtype", given.get("torch_dtype", "auto"))
        if dtype == "auto" and is_auto and config is None:
            dtype = given.get("torch_dtype", "auto")  # an Auto class writes it into the config
        if dtype == "auto":
            dtype = getattr(config, "dtype", None)
        quantization = _as_dict(given.get("quantization_config"))
        parallel = ranks.distributed_config(given)

        def size(*names: str) -> int:
            return max(getattr(parallel, name, None) or 1 for name in names)

        wanted = Wanted(
            model=model,
            revision=given.get("revision"),
            engine=ENGINE,
            engine_version=transformers.__version__,
            dtype=dtype and dtype_name(getattr(torch, str(dtype), dtype)),
            quantization=quantization and quantization.get("quant_method"),
            quantization_config=quantization,
            tensor_parallel_size=size("tp_size"),
            pipeline_parallel_size=size("pp_size"),
            expert_parallel_size=size("ep_size"),
            data_parallel_size=size("dp_size", "fsdp_size"),
        )
        return cls(model_class, wanted, given, config, parallel if size("tp_size") > 1 else None)

    @property
    def rank(self) -> int:
        return ranks.own_rank() if self.parallel else 0

    def pick(self, names: frozenset[str]) -> dict[str, Any]:
        return {name: value for name, value in self.options.items() if name in names}

    @property
    def is_auto(self) -> bool:
        return _is_auto(self.model_class)

    @property
    def config_values(self) -> dict[str, Any]:
        """The options that are none of `from_pretrained`'s own."""
        return self.pick(frozenset(self.options.keys() - _UNDERSTOOD) | CONFIG_OPTIONS)

    def part_of(self, settings: dict[str, Any]) -> dict[str, Any] | None:
        """What the class is built from: the whole config, or a part such as its text model's."""
        kind, model_class = settings["model_type"], self.model_class
        if self.is_auto:
            if kind not in transformers.CONFIG_MAPPING:
                return settings  # only its own code knows
            if transformers.CONFIG_MAPPING[kind] not in model_class._model_mapping:
                return None
            found = model_class._model_mapping[transformers.CONFIG_MAPPING[kind]]
            model_class = found[0] if isinstance(found, tuple) else found
        config_class = getattr(model_class, "config_class", None)
        for part in (
            settings.get(getattr(config_class, "base_config_key", "")),
            settings,
            *settings.values(),
        ):
            if config_class and isinstance(part, dict) and part.get("model_type") == config_class.model_type:
                return part
        return settings if self.is_auto else None

    def match(self, reply: pb.ManifestReply, on_copy: identity.OnCopy) -> identity.Match:
        manifest = reply.manifest
        traits, lookup = Traits.of(manifest.fingerprint), self._lookup()
        if traits.engine != ENGINE:
            return identity.Match([phrase("engine", ENGINE, str(traits.engine))])
        found = identity.match(self.wanted, reply, on_copy, lookup)
        settings = json.loads(manifest.engine_data["config"])
        differences = [
            *found.differences,
            *self._dtype_differences(settings, manifest, found),
            *self._config_differences(settings),
            *self._refusals(),
            *self._code_differences(traits),
            *self._adapter_differences(manifest, found),
            *compare("tp_plan", getattr(self.parallel, "tp_plan", None) or "auto", "auto"),
        ]
        return replace(found, differences=differences)

    def _lookup(self) -> Lookup:
        safetensors, variant = self.options.get("use_safetensors"), self.options.get("variant", "")
        pickled = None if safetensors is None else not safetensors
        subfolder = os.path.normpath(self.options.get("subfolder", ""))
        choose = partial(choice.chosen_files, variant=variant, pickled=pickled)
        access = self.pick(FETCH_OPTIONS - {"proxies"})
        return Lookup("" if subfolder == "." else subfolder, variant, pickled, access, choose)

    def _dtype_differences(
        self, settings: dict[str, Any], manifest: pb.Manifest, found: identity.Match
    ) -> Iterator[str]:
        """A named model with no `dtype` is wanted as a load from disk would have it."""
        part, data = self.part_of(settings) or settings, manifest.engine_data
        # A dtype that only the whole config was given may not reach its part.
        is_open = self.options.get("dtype") == "auto" and self.config is None and part is not settings
        if self.wanted.model is None or not (self.wanted.dtype is None or is_open):
            return
        stated = None if self.config is not None else part.get("dtype")
        dtype = (
            data["own_dtype"]
            if stated and part is settings
            else stated or data.get("stored_dtype", data["own_dtype"])
        )
        if not stated and found.files and not found.differences:
            # It goes by the first file, and a copy may be sharded in another way.
            dtype = choice.stored_dtype(found.files, self.options.get("variant", ""))
        yield from compare("dtype", dtype, Traits.of(manifest.fingerprint).dtype)

    def _config_differences(self, settings: dict[str, Any]) -> Iterator[str]:
        part = self.part_of(settings) or settings
        if self.config is not None:
            given = as_json_value(self.config.to_dict())
            cached = settings if given["model_type"] == settings["model_type"] else part
            yield from compare("config", _compared(given), _compared(cached))
        for name in sorted(self.options.keys() - _UNDERSTOOD):
            value = _setting(settings if self.is_auto else part, name)
            yield from compare(name, as_json_value(self.options[name]), value)

    def _refusals(self) -> Iterator[str]:
        """What a load from disk would not accept."""
        if self.options.get("variant") == "":
            yield "variant is empty"
        if self.wanted.model and self.config is not None and self.config is self.options["config"]:
            yield from (f"{name} must be set in the config that is given" for name in self.config_values)

    def _adapter_differences(self, manifest: pb.Manifest, found: identity.Match) -> Iterator[str]:
        """With peft installed, a load from disk applies an adapter that lies beside the weights."""
        if not ((model := self.wanted.model) and import_utils.is_peft_available()):
            return
        depth = len(Path(self._lookup().subfolder).parts)
        folders = [found.folder, *found.folder.parents[:depth]] if found.folder else []
        is_keepers = not found.is_whole and "has_adapter" in manifest.engine_data
        if is_keepers or any((folder / ADAPTER_FILE).exists() for folder in folders):
            yield phrase("adapter", f"the one in {model}", "none")

    def _code_differences(self, traits: Traits) -> Iterator[str]:
        has_code = bool((traits.config or {}).get("auto_map"))
        if has_code and self.options.get("trust_remote_code") and not traits.code_digest:
            yield phrase("trust_remote_code", "true", "false")


def _is_own(model_class: Any, option: str) -> bool:
    """None leaves such an option unset. Any other goes on to the config, or to the model's class."""
    if option in _UNDERSTOOD | {*_UNSET}:
        return option not in CONFIG_OPTIONS
    # It declares only some of its options, and takes the rest out of `kwargs`.
    taken = rf'(kwargs\.pop\(|for name in \[.*)"{re.escape(option)}"'
    classes: list[Any] = [transformers.PreTrainedModel, *[transformers.AutoModel] * _is_auto(model_class)]
    return any(
        option in inspect.signature(load).parameters or re.search(taken, inspect.getsource(load))
        for load in (each.from_pretrained for each in classes)
    )


def _setting(settings: dict[str, Any], name: str) -> Any:
    """A config also works out some, such as `num_labels`, and has other names for some."""
    if name in settings or (kind := settings["model_type"]) not in transformers.CONFIG_MAPPING:
        return settings.get(name, ...)
    config = transformers.CONFIG_MAPPING[kind].from_dict(copy.deepcopy(settings))
    return as_json_value(getattr(config, name)) if hasattr(config, name) else ...


def _as_dict(config: Any) -> Any:
    return as_json_value(config.to_dict() if hasattr(config, "to_dict") else config)


def _compared(config: Any) -> Any:
    if not isinstance(config, dict):
        return config
    return {key: _compared(value) for key, value in config.items() if key not in _NOT_COMPARED}


def _is_auto(model_class: Any) -> bool:
    return hasattr(model_class, "_model_mapping")
