"""What the arguments of a transformers `from_pretrained` call ask of the cache."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.utils import import_utils
from transformers.utils.hub import cached_file

from weightcache import hub, identity
from weightcache.adapters import ranks
from weightcache.adapters.slots import dtype_name
from weightcache.checkpoints.files import local_path
from weightcache.protocol import messages as pb
from weightcache.protocol.fingerprint import Traits, Wanted, as_json_value, compare, phrase, split_hub_name

ENGINE = "transformers"
ADAPTER_FILE = "adapter_config.json"

# Options that say how to fetch files.
FETCH_OPTIONS = frozenset({"cache_dir", "local_files_only", "proxies", "token"})
# Options that change how the model runs, and none of its tensors.
KERNEL_OPTIONS = frozenset({"attn_implementation", "experts_implementation"})
CONFIG_OPTIONS = frozenset({"output_attentions", "output_hidden_states", "return_dict", "use_cache"})
_UNDERSTOOD = frozenset(
    {"low_cpu_mem_usage", "use_safetensors", "weights_only", "trust_remote_code", "generation_config"}
    | {"config", "device_map", "dtype", "quantization_config", "revision", "torch_dtype"}
    | {"distributed_config", "tp_plan", "tp_size"}
    | FETCH_OPTIONS
    | KERNEL_OPTIONS
    | CONFIG_OPTIONS
)
_UNSET = {"force_download": False, "ignore_mismatched_sizes": False, "subfolder": "", "use_kernels": False}
# A load overwrites these, or they are compared as traits.
_NOT_COMPARED = CONFIG_OPTIONS | {"architectures", "distributed_config", "dtype"}


@dataclass(frozen=True)
class Request:
    wanted: Wanted
    options: Mapping[str, Any]
    # The `config` option, loaded if it was a path.
    config: Any
    # A DistributedConfig, where there is more than one rank.
    parallel: Any

    @classmethod
    def parse(cls, model: str | None, options: Mapping[str, Any]) -> Request:
        # None leaves an option of transformers' own unset, but sets a value of the config.
        given = {
            name: value
            for name, value in options.items()
            if (value != _UNSET.get(name, ...) if value is not None else name not in _UNDERSTOOD)
        }
        if isinstance(config := given.get("config"), str | os.PathLike):
            trusted = bool(given.get("trust_remote_code"))
            config = transformers.AutoConfig.from_pretrained(config, trust_remote_code=trusted)
        dtype = given.get("dtype", given.get("torch_dtype", "auto"))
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
        return cls(wanted, given, config, parallel if size("tp_size") > 1 else None)

    @property
    def rank(self) -> int:
        return ranks.own_rank() if self.parallel else 0

    def pick(self, names: frozenset[str]) -> dict[str, Any]:
        return {name: value for name, value in self.options.items() if name in names}

    def own_file(self, name: str) -> Path | None:
        """The one that a plain load of the named model would read."""
        model, revision = str(self.wanted.model), self.wanted.revision
        if os.path.exists(path := local_path(model)):
            return file if (file := hub.snapshot_in(path) / name).exists() else None
        model, suffix = split_hub_name(model)
        try:
            return Path(
                str(cached_file(model, name, revision=revision or suffix, **self.pick(FETCH_OPTIONS)))
            )
        except OSError:  # which transformers too takes to mean that there is none
            return None

    def differences(self, reply: pb.ManifestReply, on_copy: identity.OnCopy) -> list[str]:
        manifest, wanted = reply.manifest, self.wanted
        traits = Traits.of(manifest.fingerprint)
        if traits.engine != ENGINE:
            return [phrase("engine", ENGINE, str(traits.engine))]
        if wanted.model is not None and wanted.dtype is None:  # as a load from disk would have it
            wanted = replace(wanted, dtype=manifest.engine_data["own_dtype"])
        return [
            *identity.differences_from(wanted, reply, on_copy),
            *self._config_differences(json.loads(manifest.engine_data["config"])),
            *self._code_differences(traits),
            *self._adapter_differences(manifest),
            *compare("tp_plan", getattr(self.parallel, "tp_plan", None) or "auto", "auto"),
        ]

    def _config_differences(self, cached: dict[str, Any]) -> Iterator[str]:
        if self.config is not None:
            yield from compare("config", _compared(as_json_value(self.config.to_dict())), _compared(cached))
        for name in sorted(self.options.keys() - _UNDERSTOOD):
            if name in cached or self.options[name] is not None:
                yield from compare(name, as_json_value(self.options[name]), cached.get(name, ...))

    def _adapter_differences(self, manifest: pb.Manifest) -> Iterator[str]:
        """With peft installed, a load from disk applies an adapter that lies beside the weights."""
        if not ((model := self.wanted.model) and import_utils.is_peft_available()):
            return
        is_own = os.path.isdir(model) or identity.has_own_files(self.wanted, manifest.fingerprint.source)
        if self.own_file(ADAPTER_FILE) if is_own else "has_adapter" in manifest.engine_data:
            yield phrase("adapter", f"the one in {model}", "none")

    def _code_differences(self, traits: Traits) -> Iterator[str]:
        has_code = bool((traits.config or {}).get("auto_map"))
        if has_code and self.options.get("trust_remote_code") and not traits.code_digest:
            yield phrase("trust_remote_code", "true", "false")


def _as_dict(config: Any) -> Any:
    return as_json_value(config.to_dict() if hasattr(config, "to_dict") else config)


def _compared(config: Any) -> Any:
    if not isinstance(config, dict):
        return config
    return {key: _compared(value) for key, value in config.items() if key not in _NOT_COMPARED}
