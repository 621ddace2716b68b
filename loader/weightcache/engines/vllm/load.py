"""One rank's load of one model, as vLLM has resolved it."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from dataclasses import asdict, dataclass, field, replace
from typing import Any
from unittest import mock

import torch

from weightcache.engines.base import Recipe
from weightcache.engines.ranks.load import PROCESS, RankLoad, follow_processing, forgotten_on_error
from weightcache.engines.replay.graph import literal
from weightcache.engines.replay.recording import keep_own
from weightcache.engines.replay.steps import Conventions, Module, OnBuilt, Processing
from weightcache.engines.vllm.hooks import hook
from weightcache.engines.vllm.server import TUNING_VARIABLE, Vllm, tuning_folder
from weightcache.protocol import messages as pb
from weightcache.protocol.fingerprint import Traits, as_json_value

_PLAIN_KV_CACHES = ("auto", "bfloat16", "float16")
# vLLM learns two things from the headers of the weight files: the layers to quantize or to skip, in any
# order, and whether a model whose config ties its embeddings has a head of its own.
LISTED_LAYERS, _UNTIED = _FROM_HEADERS = "listed_layers", "word_embeddings_untied_by_checkpoint"
_LAYER_LISTS = ("modules_to_not_convert", "modules_in_block_to_quantize", "checkpoint_unquantized_modules")
_CONVENTIONS = Conventions(
    foreign=("vllm.config", "vllm.compilation", "vllm.distributed", "vllm.logger", "vllm.platforms"),
    # Our own patch, a timer, and vLLM's notes for reloading weights in place, which hold addresses.
    ignored=frozenset(
        {
            PROCESS,
            "online_quantization_time",
            "_ckpt",
            "_ckpt_owner",
            "_ckpt_param_names",
            "_loaded_params",
            "_required_params",
        }
    ),
    kernel_attributes=frozenset({"quant_method", "scheme"}),
)


@dataclass(frozen=True)
class VllmLoad(RankLoad):
    config: Any
    model_config: Any
    prefix: str = ""
    # Fields of vLLM's LoadConfig for reading the disk.
    disk: Mapping[str, Any] = field(
        default_factory=lambda: dict(load_format="auto", model_loader_extra_config={})
    )
    engine, conventions = Vllm.dialect.name, _CONVENTIONS

    @property
    def name(self) -> str:
        return str(self.model_config.model)

    @property
    def draft_role(self) -> str:
        return f"draft {self.model_config.architecture}{self.prefix and ' '}{self.prefix}"

    @property
    def has_independent_draft(self) -> bool:
        return getattr(self.config.speculative_config, "method", None) == "draft_model"

    @property
    def rank(self) -> int:
        parallel = self.config.parallel_config
        return int(parallel.get_local_gpu_index(parallel.rank % parallel.local_world_size))

    @property
    def device(self) -> torch.device:
        kind = self.config.device_config.device.type
        return torch.device(kind, torch.cuda.current_device()) if kind == "cuda" else torch.device(kind)

    def writers(self) -> Mapping[str, object]:
        config, offload = self.config, self.config.offload_config
        return {
            "sleep mode": config.model_config.enable_sleep_mode,
            "expert load balancing": config.parallel_config.enable_eplb,
            "weight transfer": config.weight_transfer_config,
            "offloading": offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size,
        }

    def traits(self) -> Traits:
        parallel, kernels = self.config.parallel_config, self.config.kernel_config
        tensor, pipeline = hook("get_tp_group")(), hook("get_pp_group")()
        copies, copy = parallel.data_parallel_size, parallel.data_parallel_rank
        experts = copies * tensor.world_size if parallel.enable_expert_parallel else 1
        kv_cache = self.config.cache_config.cache_dtype
        return Traits(
            engine_version=hook("version"),
            architecture=self.model_config.architecture,
            dtype=str(self.model_config.dtype).removeprefix("torch."),
            quantization=self.model_config.quantization,
            kv_cache_dtype=None if kv_cache in _PLAIN_KV_CACHES else kv_cache,
            kernel_backends={"linear": str(kernels.linear_backend), "moe": str(kernels.moe_backend)},
            tensor_parallel_size=tensor.world_size,
            tensor_parallel_rank=tensor.rank_in_group,
            pipeline_parallel_size=pipeline.world_size,
            pipeline_parallel_rank=pipeline.rank_in_group,
            data_parallel_size=copies,
            data_parallel_rank=copy,
            expert_parallel_size=experts,
            expert_parallel_rank=(copy * tensor.world_size + tensor.rank_in_group) % experts,
        )

    def request(self) -> dict[str, Any]:
        model, parallel = self.model_config, self.config.parallel_config
        quantization = dict(self._quantization)
        lists = {name: sorted(layers) for name in _LAYER_LISTS if (layers := quantization.pop(name, None))}
        config, is_untied = deepcopy(model.hf_config), getattr(model, _UNTIED, False)
        if is_untied or getattr(config, "tie_word_embeddings", False):
            _tie(config, True)
        choices = asdict(self.traits()) | {
            "config": config.to_dict(),  # with --hf-overrides
            _UNTIED: is_untied,
            "quantization_config": {name: literal(value) for name, value in quantization.items()},
            LISTED_LAYERS: lists,
            "convert": model.convert_type,
            "expert_placement": parallel.expert_placement_strategy,
            "prefill_context_parallel_size": parallel.prefill_context_parallel_size,
            "encoder_parallelism": getattr(model.multimodal_config, "mm_encoder_tp_mode", None),
        }
        return dict(as_json_value(choices))

    def stated_request(self) -> dict[str, Any]:
        return {name: value for name, value in self.request().items() if value or name not in _FROM_HEADERS}

    @property
    def _quantization(self) -> dict[str, Any]:
        is_target = self.model_config is self.config.model_config
        return getattr(self.config.quant_config, "__dict__", {}) if is_target else {}

    def world(self) -> Any:
        return hook("get_world_group")()

    def reading(self, disk: Mapping[str, Any]) -> VllmLoad:
        return replace(self, disk=disk)

    def from_disk(self) -> Module:
        return self._load_with(self._disk_loader())

    def run(self, on_built: OnBuilt, processing: Processing) -> Module:
        loader = self._disk_loader()
        read = loader.load_weights
        hook("load_dense_weights")  # before it is replaced
        with ExitStack() as patches:

            def load_weights(model: Module, model_config: Any) -> None:
                methods = follow_processing(model, processing, patches)

                def pass_over() -> None:
                    if any(getattr(each, "uses_meta_device", False) for each in methods):
                        hook("finalize_layerwise_processing")(model, model_config)

                def fill() -> None:
                    read(model, model_config)
                    _keep_another_head_apart(model, model_config)

                on_built(model, fill, pass_over)

            patches.callback(delattr, loader, "load_weights")
            patches.enter_context(
                mock.patch.object(hook("adapters"), "_load_dense_weights", _load_dense_layer)
            )
            loader.load_weights = load_weights
            return self._load_with(loader)

    def _disk_loader(self) -> Any:
        return hook("get_model_loader")(replace(self.config.load_config, **self.disk))

    def _load_with(self, loader: Any) -> Module:
        model: Module = loader.load_model(
            vllm_config=self.config, model_config=self.model_config, prefix=self.prefix
        )
        return model

    @contextmanager
    def replaying(self, request: Mapping[str, Any]) -> Iterator[None]:
        # With the weight files gone, vLLM reads no headers, and would build other layers.
        self._quantization.update(request[LISTED_LAYERS])
        if request[_UNTIED]:
            _tie(self.model_config.hf_config, False)
            setattr(self.model_config, _UNTIED, True)
        compilation = self.config.compilation_config
        experts = len(compilation.static_all_moe_layers)
        try:
            with forgotten_on_error(hook("rotary_tables"), compilation.static_forward_context):
                yield
        except Exception:
            del compilation.static_all_moe_layers[experts:]
            raise

    def share_caches(self, manifest: pb.Manifest) -> None:
        """vLLM keys what it compiles and tunes by the model's name, and the builder may have had another."""
        if folder := tuning_folder():
            os.environ[TUNING_VARIABLE] = str(folder)
        recipe, inner = Recipe.of(manifest), hook("compile_factors")
        built_as = {"model": recipe.model, "revision": recipe.revision} if recipe else {}

        def compile_factors(config: Any) -> Any:
            return inner(config) | (built_as if config.model == self.name else {})

        hook("ModelConfig").compile_factors = compile_factors


def _tie(config: Any, is_tied: bool) -> None:
    config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = is_tied


def _keep_another_head_apart(model: Module, model_config: Any) -> None:
    """vLLM ties a head that equals the embeddings, as scratch weights would. It looks only once."""
    pair = getattr(model_config, _UNTIED, False) and hook("get_untied_head")(model)
    if pair and not torch.equal(pair.lm_head.weight, pair.embed_tokens.weight):
        hook("tie_if_alike")(model, model_config)


def _load_dense_layer(layer: Module, *arguments: Any, **options: Any) -> Any:
    """Sentence Transformers keeps these in folders of their own, so each engine reads its own."""
    keep_own(layer)
    return hook("load_dense_weights")(layer, *arguments, **options)
