"""All use of vLLM, for builders and for engines. Importing this module does not import vLLM.

Most of it is private to vLLM, so `check_version` admits only the releases that it is written for.
"""

from __future__ import annotations

import gc
import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NoReturn, Protocol

import torch

from weightcache.adapters import blanks
from weightcache.adapters.slots import add_missing, dtype_name, slots
from weightcache.errors import CacheMissError, InvalidModelError, SettingsError
from weightcache.protocol.fingerprint import UNSHARDED, Traits, as_json_value, compare
from weightcache.publication import Publication, publish

# 0.32 has been run, as a build for the CPU. 0.35 has only been read.
RELEASES = ("0.32", "0.35")
TUNING_VARIABLE = "VLLM_FLASHINFER_AUTOTUNE_CACHE_DIR"
_CHOICES, _OUTLINE = "vllm.choices", "vllm.outline"  # keys of a manifest's engine_data
_PLAIN_KV_CACHES = ("auto", "bfloat16", "float16")
# The one buffer that is large and, in most models, only read. Attention, for one, writes to its own.
_SHARED_BUFFER = ".cos_sin_cache"
_REWRITTEN = ".wk_weights_proj.weight"  # an indexer fuses into it again as it is set up
_MAX_NAMED = 5


def check_version() -> None:
    import vllm

    if ".".join(vllm.__version__.split(".")[:2]) not in RELEASES:
        raise SettingsError(
            f"the plugin knows vLLM {' and '.join(RELEASES)}, not {vllm.__version__}; install one of those",
            reason="UnsupportedVersion",
        )


class Source(Protocol):
    """What stands behind a load format."""

    def model(self, load: Load) -> torch.nn.Module: ...

    def external_bytes(self, load: Load) -> int: ...


def register(load_format: str, source_for: Callable[[Any], Source]) -> None:
    """Through vLLM's public interface alone. `source_for` gets --model-loader-extra-config."""
    from vllm.model_executor.model_loader import BaseModelLoader, register_model_loader

    class WeightCacheLoader(BaseModelLoader):  # type: ignore[misc]
        def __init__(self, load_config: Any) -> None:
            super().__init__(load_config)
            self._source = source_for(load_config.model_loader_extra_config)

        def get_external_weight_memory(self, vllm_config: Any) -> int:
            held = self._source.external_bytes(Load(vllm_config, vllm_config.model_config))
            _charge(load_format, held)
            return held

        def load_model(self, vllm_config: Any, model_config: Any, prefix: str = "") -> torch.nn.Module:
            return self._source.model(Load(vllm_config, model_config, prefix))

        def download_model(self, model_config: Any) -> None:
            """The keeper has the weights, and a fallback fetches its own."""

        def load_weights(self, model: torch.nn.Module, model_config: Any) -> None:
            raise SettingsError("cached weights are read-only; use `weightcache reload`, and restart vLLM")

    register_model_loader(load_format)(WeightCacheLoader)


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
        return int(_ranks().rank_in_group)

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

        parallel, kernels, ranks = self.config.parallel_config, self.config.kernel_config, _ranks().world_size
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

    def differences(self, engine_data: Mapping[str, str]) -> list[str]:
        """Beyond the traits."""
        return _differences("vllm", self._choices(), engine_data[_CHOICES])

    def of_all_ranks(self, value: str | None) -> list[str | None]:
        """A collective call."""
        values = [value] * _ranks().world_size
        if len(values) > 1:
            torch.distributed.all_gather_object(values, value, group=_ranks().cpu_group)
        return values

    def from_disk(self) -> torch.nn.Module:
        from vllm.model_executor.model_loader import get_model_loader

        loader = get_model_loader(self._disk_config())
        model: torch.nn.Module = loader.load_model(
            vllm_config=self.config, model_config=self.model_config, prefix=self.prefix
        )
        return model

    def assemble(self, tensors: blanks.Tensors, engine_data: Mapping[str, str]) -> torch.nn.Module:
        """The model on these tensors. After a miss, vLLM is left able to load it from disk."""
        from vllm.model_executor.model_loader.utils import initialize_model, process_weights_after_loading
        from vllm.model_executor.utils import weights_already_processed
        from vllm.utils.torch_utils import set_default_torch_dtype

        with self._forgotten_on_error(), set_default_torch_dtype(self.model_config.dtype), _unpacked():
            with torch.device("meta"):
                model: torch.nn.Module = initialize_model(
                    vllm_config=self.config, model_config=self.model_config, prefix=self.prefix
                )
            if found := _differences("layers", _outline(model), engine_data[_OUTLINE]):
                raise CacheMissError(f"these arguments give {self.name} other layers: {'; '.join(found)}")
            _check_methods(model)
            blanks.fill(model, tensors, _is_part)
            with weights_already_processed():  # so this only chooses kernels, and derives working state
                process_weights_after_loading(model, self.model_config, self.device)
            add_missing(model, tensors)
            blanks.check_filled(model, tensors, _is_part)
        return model.eval()

    def publish(self, stored: blanks.Tensors) -> Publication:
        """Load and post-process these tensors of a checkpoint. The result is on the host."""
        from vllm.model_executor.model_loader import DefaultModelLoader

        traits, engine_data = self.traits(), {_CHOICES: json.dumps(self._choices())}
        nooks: list[blanks.Nook] = []

        class Loader(DefaultModelLoader):  # type: ignore[misc]
            def get_all_weights(self, *_: Any, **__: Any) -> Iterator[tuple[str, torch.Tensor]]:
                """Only what the digest covers. vLLM would choose among the folder's files by itself."""
                yield from stored.items()

            def load_weights(self, model: torch.nn.Module, model_config: Any) -> None:
                blanks.marking(False)
                engine_data[_OUTLINE] = json.dumps(_outline(model))
                nooks.extend(blanks.nooks(model, _is_part))
                _check_methods(model)
                super().load_weights(model, model_config)
                _zero_padding(model)
                # vLLM's own check passes over linear layers.
                if missed := blanks.unloaded(model):
                    raise InvalidModelError(
                        f"{model_config.model} has no values, or NaN, for {missed[0]} "
                        f"({len(missed)} in all); check that its config belongs to these weights"
                    )

        blanks.marking(True)
        with _unpacked():
            model = Loader(self._disk_config()).load_model(self.config, self.model_config)
        found = {slot.name: slot.tensor for slot in slots(model)} | {at.name: at.content for at in nooks}
        # What vLLM keeps on the host beside a GPU, an engine makes for itself.
        tensors = {name: each for name, each in found.items() if getattr(each, "device", None) == self.device}
        parameters = dict(model.named_parameters(remove_duplicate=False))
        tables = {
            slot.name
            for slot in slots(model)
            if slot.name.endswith(_SHARED_BUFFER) and not hasattr(slot.module, "update_cache")
        }
        private = tensors.keys() - parameters.keys() - tables
        rewritten = [name for name in tensors if name.endswith(_REWRITTEN)]
        publication = publish(tensors, writable=rewritten, traits=traits, engine_data=engine_data)
        for tensor in tensors.values():
            if tensor.is_cuda:  # the segments need the room, and vLLM's globals keep the model alive
                tensor.untyped_storage().resize_(0)
        return replace(publication, working=frozenset(private))

    def _choices(self) -> Any:
        """What can change a tensor's values and leave its form alone."""
        model = self.model_config
        choices = {
            "config": model.hf_config.to_dict(),  # with --hf-overrides
            "convert": model.convert_type,
            "experts": self.config.parallel_config.expert_placement_strategy,
        }
        return as_json_value(choices)

    def _disk_config(self) -> Any:
        return replace(self.config.load_config, load_format="auto", model_loader_extra_config={})

    @contextmanager
    def _forgotten_on_error(self) -> Iterator[None]:
        """Layers enter themselves in tables, where a second model would clash with them or reuse them."""
        from vllm.model_executor.layers.rotary_embedding import _ROPE_DICT

        compilation = self.config.compilation_config
        tables = [_ROPE_DICT, compilation.static_forward_context]
        before, experts = [set(table) for table in tables], len(compilation.static_all_moe_layers)
        try:
            yield
        except Exception:
            for table, kept in zip(tables, before, strict=True):
                for key in table.keys() - kept:
                    del table[key]
            del compilation.static_all_moe_layers[experts:]
            raise


def _check_methods(model: torch.nn.Module) -> None:
    """vLLM's own refusal is a RuntimeError, which would allow no fallback."""
    for name, module in model.named_modules():
        method = getattr(module, "quant_method", None)
        if not getattr(method, "supports_pre_processed_weights", True):
            raise SettingsError(
                f"{type(method).__name__} of {name} cannot use cached weights; do without the plugin",
                reason="Unsupported",
            )


def _zero_padding(model: torch.nn.Module) -> None:
    """Some back ends pad the experts. No checkpoint fills that, and vLLM clears it only later."""
    from vllm.model_executor.layers.fused_moe.oracle import unquantized

    if zero := getattr(unquantized, "_zero_intermediate_padding", None):  # 0.32 has none
        for module in model.modules():
            if hasattr(module, "w13_weight") and hasattr(module, "moe_config"):
                zero(module.moe_config, module.w13_weight.data, module.w2_weight.data)


def _charge(name: str, held: int) -> None:
    """0.35 works out its budget again from this account if it gives up its extensible KV cache."""
    with suppress(ImportError):  # 0.32 has none
        from vllm.model_executor.model_loader.weight_cache.utils import record_external_weight_charge

        record_external_weight_charge(name, held)


def _ranks() -> Any:
    from vllm.distributed import get_tp_group

    return get_tp_group()


def _unproven(what: str) -> NoReturn:
    raise SettingsError(
        f"{what} has not been shown to give the same output from the cache; do without it, or without "
        "the plugin",
        reason="Unsupported",
    )


def _is_part(value: object) -> bool:
    """Attention back ends, kernels and the like. Configs and process groups belong to the process."""
    home = type(value).__module__
    return home.startswith("vllm.") and not home.startswith(("vllm.config", "vllm.distributed"))


def _outline(model: torch.nn.Module) -> dict[str, str]:
    """With the back end that `auto` has become for each layer of experts, as each orders its weights."""
    methods = {name: getattr(module, "quant_method", None) for name, module in model.named_modules()}
    backends = {name: getattr(method, "unquantized_backend", None) for name, method in methods.items()}
    return blanks.outline(model) | {name: str(each) for name, each in backends.items() if each}


def _differences(field: str, wanted: Any, cached: str) -> list[str]:
    return list(compare(field, wanted, json.loads(cached)))[:_MAX_NAMED]


@contextmanager
def _unpacked() -> Iterator[None]:
    """On a CPU, vLLM would copy each matrix into a handle of oneDNN's, which cannot be shared."""
    from vllm.model_executor.layers import utils, vocab_parallel_embedding

    def keep_plain(layer: Any, *_: Any, **__: Any) -> None:
        layer.cpu_linear = torch.nn.functional.linear

    name = "dispatch_cpu_unquantized_gemm"
    with ExitStack() as stack:
        for module in (utils, vocab_parallel_embedding):
            if hasattr(module, name):
                stack.callback(setattr, module, name, getattr(module, name))
                setattr(module, name, keep_plain)
        yield


def share_tuning() -> Path | None:
    """Keep the autotuner's results beside vLLM's compile cache, which builders and engines share."""
    if root := os.environ.get("VLLM_CACHE_ROOT"):
        os.environ.setdefault(TUNING_VARIABLE, os.path.join(root, "autotune"))
    return Path(folder) if (folder := os.environ.get(TUNING_VARIABLE)) else None


@dataclass(frozen=True)
class Rank:
    """A builder, as one rank of a vLLM that has no scheduler and serves nothing."""

    # For vLLM's parser, with the model and the number of ranks.
    arguments: Sequence[str]
    rank: int
    device: torch.device
    # A file through which the ranks find each other.
    rendezvous: str

    @contextmanager
    def loading(self) -> Iterator[Load]:
        from vllm.config import set_current_vllm_config
        from vllm.distributed import destroy_distributed_environment, destroy_model_parallel
        from vllm.platforms import current_platform
        from vllm.utils.import_utils import resolve_obj_by_qualname
        from vllm.v1.worker.gpu_worker import init_worker_distributed_environment
        from vllm.v1.worker.workspace import init_workspace_manager, reset_workspace_manager

        config = self._config(disable_custom_all_reduce=True)  # its buffers would outlast the load
        resolve_obj_by_qualname(
            config.parallel_config.worker_cls
        )  # importing it adapts torch to the platform
        with set_current_vllm_config(config):
            init_worker_distributed_environment(
                config, self.rank, self._address, self._local_rank, current_platform.dist_backend
            )
            init_workspace_manager(self.device)
            yield Load(config, config.model_config)
        torch.distributed.barrier(_ranks().cpu_group)
        reset_workspace_manager()
        destroy_model_parallel()
        destroy_distributed_environment()
        if self.device.type == "cuda":
            gc.collect()
            torch.cuda.empty_cache()

    def tuner(self, source: Source) -> Tuner:
        """On vLLM's own worker, whose model comes from `source`."""
        from vllm.config import set_current_vllm_config
        from vllm.v1.worker.worker_base import WorkerWrapperBase

        register(load_format := "weightcache-builder", lambda _: source)
        # It makes no KV cache, and must start beside the weights and any engines.
        config = self._config(load_format=load_format, gpu_memory_utilization=0.01)
        worker = WorkerWrapperBase(rpc_rank=0, global_rank=self.rank)
        place = dict(rank=self.rank, local_rank=self._local_rank, distributed_init_method=self._address)
        worker.init_worker([dict(vllm_config=config, is_driver_worker=self.rank == 0, **place)])
        worker.init_device()
        with set_current_vllm_config(config):
            worker.load_model()
        return Tuner(config, worker.model_runner)

    @property
    def _meeting(self) -> Path:
        """A CPU worker names shared memory after this file, so the name alone must be unique."""
        path = Path(self.rendezvous)
        return path.with_name(path.parent.name + path.name)

    @property
    def _address(self) -> str:
        return f"file://{self._meeting}"

    @property
    def _local_rank(self) -> int:
        return self.rank if self.device.index is None else self.device.index

    def _config(self, **own: Any) -> Any:
        check_version()
        from vllm.engine.arg_utils import EngineArgs
        from vllm.platforms import current_platform
        from vllm.usage.usage_lib import UsageContext
        from vllm.utils.argparse_utils import FlexibleArgumentParser

        if current_platform.device_type != self.device.type:
            raise SettingsError(
                f"this vLLM runs on {current_platform.device_type or 'no device here'}, and the weights are "
                f"to be on {self.device.type}; change --device, or install another build"
            )
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
        os.environ["VLLM_HOST_IP"] = "127.0.0.1"
        os.environ["VLLM_DIST_IDENT"] = self._meeting.name

        class Parser(FlexibleArgumentParser):  # type: ignore[misc]
            def error(self, message: str) -> NoReturn:
                raise SettingsError(f"vLLM's parser says: {message}; check each --engine-arg")

        parser = EngineArgs.add_cli_args(Parser(allow_abbrev=False))
        given = EngineArgs.from_cli_args(parser.parse_args(list(self.arguments)))
        # A draft is a component of its own.
        given = replace(given, speculative_config=None, **own)
        return given.create_engine_config(UsageContext.OPENAI_API_SERVER)  # for a server's batch sizes


@dataclass(frozen=True)
class Tuner:
    config: Any
    runner: Any

    def objection(self) -> str | None:
        """Why an engine with these arguments would not tune."""
        from vllm.platforms import current_platform

        if self.config.kernel_config.enable_flashinfer_autotune is False:
            return "vLLM's arguments turn its autotuner off"
        if not current_platform.has_device_capability(90):
            return "vLLM tunes only on GPUs of compute capability 9.0 or more"
        return None

    def tune(self) -> None:
        from vllm.config import set_current_vllm_config
        from vllm.model_executor.warmup.kernel_warmup import flashinfer_autotune
        from vllm.platforms import current_platform

        with set_current_vllm_config(self.config):
            current_platform.update_block_size_for_backend(self.config)
            flashinfer_autotune(self.runner, skip_attn=True)  # attention needs a KV cache

    def run(self) -> None:
        """The largest batch, as an engine runs it at its start."""
        from vllm.config import set_current_vllm_config

        with set_current_vllm_config(self.config), torch.inference_mode():
            self.runner.profile_run()
