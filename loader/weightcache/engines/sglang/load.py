"""One rank's load of one model, as SGLang has resolved it."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, replace
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch

from weightcache.engines.base import Recipe
from weightcache.engines.dialect import DTYPE
from weightcache.engines.options import Options
from weightcache.engines.ranks.load import PROCESS, RankLoad, follow_processing, forgotten_on_error
from weightcache.engines.replay.scratch import large_blocks_kept_whole
from weightcache.engines.replay.steps import Conventions, Module, OnBuilt, Processing
from weightcache.engines.sglang.hooks import hook
from weightcache.engines.sglang.server import Sglang, kernel_folder
from weightcache.errors import SettingsError
from weightcache.protocol import messages as pb
from weightcache.protocol.fingerprint import Traits, as_json_value

_CONVENTIONS = Conventions(
    foreign=("sglang.srt.distributed", "sglang.srt.runtime_context", "sglang.srt.server_args"),
    ignored=frozenset({PROCESS}),
    kernel_attributes=frozenset({"quant_method", "scheme"}),
)
_PLAIN_KV_CACHES = ("auto", "bf16", "bfloat16")
# These follow from where the model lies and how it is served.
_NOT_OF_THE_WEIGHTS = ("_name_or_path", "name_or_path", "context_len")


@dataclass(frozen=True)
class SglangLoad(RankLoad):
    load_config: Any
    model_config: Any
    device_config: Any
    engine, conventions = Sglang.dialect.name, _CONVENTIONS

    @property
    def name(self) -> str:
        return str(self.model_config.model_path)

    @property
    def rank(self) -> int:
        devices = hook("get_device")()
        return int((self.device_config.gpu_id - devices.base_gpu_id) // devices.gpu_id_step)

    @property
    def device(self) -> torch.device:
        kind = torch.device(self.device_config.device).type
        return torch.device(kind, torch.cuda.current_device()) if kind == "cuda" else torch.device(kind)

    @property
    def draft_role(self) -> str:
        return f"draft {self._architecture} {self.load_config.draft_model_idx or 0}"

    @property
    def has_independent_draft(self) -> bool:
        return bool(hook("get_spec")().speculative_algorithm == "STANDALONE")

    @property
    def _architecture(self) -> str:
        return str(self.model_config.hf_config.architectures[0])

    def writers(self) -> Mapping[str, object]:
        model, settings = hook("get_model")(), hook("get_exec")()
        experts, offload, parallel = settings.moe, settings.offload, hook("get_parallel")()
        spread = parallel.dwdp_size, parallel.dense_dwdp_size, parallel.shared_experts_dwdp_size
        draft = hook("get_spec")().speculative_draft_model_path
        return {
            "the memory saver": settings.features.enable_memory_saver,
            "expert load balancing": experts.enable_eplb,
            "elastic expert parallelism": experts.elastic_ep_backend,
            "keeping experts on the host": experts.enable_paged_experts or experts.kt_weight_path,
            "offloading": offload.cpu_offload_gb
            or offload.offload_group_size > 0
            or offload.ple_offload_embedding,
            "DWDP": any((size or 1) > 1 for size in spread),
            "a draft's mask embedding": draft and os.path.exists(os.path.join(draft, "mask_embedding.pt")),
            "an overlapped load": model.is_startup_weight_load_overlap,
            "SGLang's own weight cache": model.weight_cache_mode != "off",
        }

    def traits(self) -> Traits:
        parallel, kv_cache = hook("get_parallel")(), hook("get_model")().kv_cache_dtype
        return Traits(
            engine_version=hook("version"),
            architecture=self._architecture,
            dtype=str(self.model_config.dtype).removeprefix("torch."),
            quantization=self.model_config.quantization,
            kv_cache_dtype=None if kv_cache in _PLAIN_KV_CACHES else kv_cache,
            tensor_parallel_size=parallel.tp_size,
            tensor_parallel_rank=parallel.tp_rank,
            pipeline_parallel_size=parallel.pp_size,
            pipeline_parallel_rank=parallel.pp_rank,
            data_parallel_size=parallel.dp_size,
            data_parallel_rank=(parallel.dp_rank or 0) if parallel.dp_size > 1 else 0,
            expert_parallel_size=parallel.moe_ep_size,
            expert_parallel_rank=parallel.moe_ep_rank,
        )

    def request(self) -> dict[str, Any]:
        """SGLang's own account of what shapes its weights. We know the files better, by their bytes."""
        with mock.patch.object(hook("load_specs"), "_weight_files", return_value=""):
            spec = hook("build_load_spec")(
                self.model_config,
                checkpoint_id=self.engine,
                device=self.device,
                draft_model_idx=self.load_config.draft_model_idx,
            )
        switches = {name: bool(is_on) for name, is_on, _ in hook("layout_switches")()}
        switches["enable_lora"] &= bool(spec.expert_placement)  # it changes the layout of experts alone
        choices = asdict(self.traits()) | {"config": _portable(self.model_config.hf_config.to_dict())}
        more = {name: getattr(spec, name) for name in spec.__struct_fields__ if name not in choices}
        del more["quant_files_hash"]  # which a hub name lacks
        return dict(as_json_value(choices | switches | more))

    def world(self) -> Any:
        return hook("get_parallel")().world_group

    def reading(self, disk: Mapping[str, Any]) -> SglangLoad:
        return replace(self, load_config=replace(self.load_config, **disk))

    def from_disk(self) -> Module:
        return self._load_with(self._disk_loader())

    def run(self, on_built: OnBuilt, processing: Processing) -> Module:
        loader, filled = self._disk_loader(), []

        def fill(model: Module, weights: Any, device: torch.device) -> None:
            filled.append(model)
            on_built(model, partial(hook("load_weights_only"), model, weights, device), lambda: None)
            with ExitStack() as patches:
                follow_processing(model, processing, patches)
                hook("postprocess_weights")(model, device)

        loader.load_weights_and_postprocess = fill
        if [model := self._load_with(loader)] != filled:
            raise SettingsError(
                f"SGLang's {type(loader).__name__} loads this model in a way that cannot be cached; "
                "save a quantized checkpoint, and serve that",
                reason="Unsupported",
            )
        return model

    @contextmanager
    def replaying(self, request: Mapping[str, Any]) -> Iterator[None]:
        with forgotten_on_error(hook("rotary_tables")), large_blocks_kept_whole():
            yield

    def share_caches(self, manifest: pb.Manifest) -> None:
        """SGLang keys its tuning by the model's name and `--dtype` as written, which may differ here."""
        os.environ.update(kernel_folder())
        if recipe := Recipe.of(manifest):
            dtype = Options.parse(Sglang.dialect, recipe.arguments).get(DTYPE) or "auto"
            hook("tuning").get_model = partial(SimpleNamespace, model_path=recipe.model, dtype=dtype)

    def _disk_loader(self) -> Any:
        """SGLang looks for Mistral's own format only where no other is named, and ours is."""
        config = self.load_config
        if config.load_format == "auto" and hook("is_in_mistrals_format")(self.name, self.revision):
            config = replace(config, load_format="mistral")
        return hook("get_model_loader")(config, self.model_config)

    def _load_with(self, loader: Any) -> Module:
        model: Module = loader.load_model(model_config=self.model_config, device_config=self.device_config)
        return model


def _portable(config: Any) -> Any:
    if not isinstance(config, dict):
        return config
    return {name: _portable(value) for name, value in config.items() if name not in _NOT_OF_THE_WEIGHTS}
