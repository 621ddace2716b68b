"""What vLLM is about to load, and whether the cache can serve that."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, NoReturn

import torch

from weightcache.adapters.slots import dtype_name
from weightcache.errors import SettingsError
from weightcache.protocol.fingerprint import UNSHARDED, Traits

# 0.32 has been run, as a build for the CPU. 0.35 has only been read.
RELEASES = ("0.32", "0.35")
_PLAIN_KV_CACHES = ("auto", "bfloat16", "float16")


def check_version() -> None:
    import vllm

    if ".".join(vllm.__version__.split(".")[:2]) not in RELEASES:
        raise SettingsError(
            f"the plugin knows vLLM {' and '.join(RELEASES)}, not {vllm.__version__}; install one of those",
            reason="UnsupportedVersion",
        )


@dataclass(frozen=True)
class Load:
    """One rank's load of one model, within vLLM's process groups."""

    config: Any
    model_config: Any
    prefix: str = ""

    @property
    def name(self) -> str:
        return str(self.model_config.model)

    @property
    def revision(self) -> str | None:
        return str(self.model_config.revision) if self.model_config.revision else None

    @property
    def is_draft(self) -> bool:
        if not (speculation := self.config.speculative_config):
            return False
        # A method that has no model of its own names the target as its draft.
        own = speculation.draft_model_config is not speculation.target_model_config
        is_named = own and self.model_config is speculation.draft_model_config
        return is_named or self.model_config is not self.config.model_config

    @property
    def has_standalone_draft(self) -> bool:
        """Other drafts, such as EAGLE's, are built around their target and take layers from it."""
        return getattr(self.config.speculative_config, "method", None) == "draft_model"

    @property
    def rank(self) -> int:
        return int(rank_group().rank_in_group)

    @property
    def device(self) -> torch.device:
        kind = self.config.device_config.device.type
        return torch.device(kind, torch.cuda.current_device()) if kind == "cuda" else torch.device(kind)

    def check_supported(self) -> None:
        check_version()
        config, model = self.config, self.model_config
        if quantization := model.quantization or config.quant_config:
            _unproven(f"quantization ({quantization})")
        if config.cache_config.cache_dtype not in _PLAIN_KV_CACHES:
            _unproven(f"a quantized KV cache ({config.cache_config.cache_dtype})")
        offload = config.offload_config
        for is_used, what in (
            (model.enable_sleep_mode, "sleep mode"),
            (config.parallel_config.enable_eplb, "expert load balancing"),
            (config.weight_transfer_config, "weight transfer"),
            (offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size, "offloading"),
        ):
            if is_used:
                raise SettingsError(
                    f"{what} moves or changes weights, which the cache shares read-only; turn it off",
                    reason="Unsupported",
                )

    def traits(self) -> Traits:
        import vllm

        parallel, kernels = self.config.parallel_config, self.config.kernel_config
        ranks = rank_group().world_size
        return replace(
            UNSHARDED,
            engine_version=vllm.__version__,
            architecture=self.model_config.architecture,
            dtype=dtype_name(self.model_config.dtype),
            kernel_backends={"linear": str(kernels.linear_backend), "moe": str(kernels.moe_backend)},
            tensor_parallel_size=ranks,
            tensor_parallel_rank=self.rank,
            pipeline_parallel_size=parallel.pipeline_parallel_size,
            data_parallel_size=parallel.data_parallel_size,
            expert_parallel_size=ranks if parallel.enable_expert_parallel else 1,
            expert_parallel_rank=self.rank if parallel.enable_expert_parallel else 0,
        )

    def of_all_ranks(self, value: str | None) -> list[str | None]:
        """A collective call."""
        values = [value] * rank_group().world_size
        if len(values) > 1:
            torch.distributed.all_gather_object(values, value, group=rank_group().cpu_group)
        return values

    def from_disk(self) -> torch.nn.Module:
        from vllm.model_executor.model_loader import get_model_loader

        loader = get_model_loader(self.disk_config())
        model: torch.nn.Module = loader.load_model(
            vllm_config=self.config, model_config=self.model_config, prefix=self.prefix
        )
        return model

    def disk_config(self) -> Any:
        return replace(self.config.load_config, load_format="auto", model_loader_extra_config={})


def rank_group() -> Any:
    from vllm.distributed import get_tp_group

    return get_tp_group()


def _unproven(what: str) -> NoReturn:
    raise SettingsError(
        f"{what} has not been shown to give the same output from the cache; do without it, or without "
        "the plugin",
        reason="Unsupported",
    )
