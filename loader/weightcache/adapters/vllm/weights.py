"""A vLLM model as tensors: a builder takes one apart, and an engine puts it together again."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch

from weightcache.adapters import blanks
from weightcache.adapters.slots import add_missing, slots
from weightcache.adapters.vllm.load import Load
from weightcache.errors import CacheMissError, InvalidModelError, SettingsError
from weightcache.protocol.fingerprint import as_json_value, compare
from weightcache.publication import Publication, publish

_CHOICES, _OUTLINE = "vllm.choices", "vllm.outline"  # keys of a manifest's engine_data
# The one buffer that is large and, in most models, only read. Attention, for one, writes to its own.
_SHARED_BUFFER = ".cos_sin_cache"
_REWRITTEN = ".wk_weights_proj.weight"  # an indexer fuses into it again as it is set up
_MAX_NAMED = 5


def publication_of(load: Load, stored: blanks.Tensors) -> Publication:
    """Load and post-process these tensors of a checkpoint. The result is on the host."""
    from vllm.model_executor.model_loader import DefaultModelLoader

    traits, engine_data = load.traits(), {_CHOICES: json.dumps(_choices(load))}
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
        model = Loader(load.disk_config()).load_model(load.config, load.model_config)
    found = {slot.name: slot.tensor for slot in slots(model)} | {at.name: at.content for at in nooks}
    # What vLLM keeps on the host beside a GPU, an engine makes for itself.
    tensors = {name: each for name, each in found.items() if getattr(each, "device", None) == load.device}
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


def differences(load: Load, engine_data: Mapping[str, str]) -> list[str]:
    """Beyond the traits."""
    return _differences("vllm", _choices(load), engine_data[_CHOICES])


def assemble(load: Load, tensors: blanks.Tensors, engine_data: Mapping[str, str]) -> torch.nn.Module:
    """The model on these tensors. After a miss, vLLM is left able to load it from disk."""
    from vllm.model_executor.model_loader.utils import initialize_model, process_weights_after_loading
    from vllm.model_executor.utils import weights_already_processed
    from vllm.utils.torch_utils import set_default_torch_dtype

    with _forgotten_on_error(load), set_default_torch_dtype(load.model_config.dtype), _unpacked():
        with torch.device("meta"):
            model: torch.nn.Module = initialize_model(
                vllm_config=load.config, model_config=load.model_config, prefix=load.prefix
            )
        if found := _differences("layers", _outline(model), engine_data[_OUTLINE]):
            raise CacheMissError(f"these arguments give {load.name} other layers: {'; '.join(found)}")
        _check_methods(model)
        blanks.fill(model, tensors, _is_part)
        with weights_already_processed():  # so this only chooses kernels, and derives working state
            process_weights_after_loading(model, load.model_config, load.device)
        add_missing(model, tensors)
        blanks.check_filled(model, tensors, _is_part)
    return model.eval()


def _choices(load: Load) -> Any:
    """What can change a tensor's values and leave its form alone."""
    model = load.model_config
    choices = {
        "config": model.hf_config.to_dict(),  # with --hf-overrides
        "convert": model.convert_type,
        "experts": load.config.parallel_config.expert_placement_strategy,
    }
    return as_json_value(choices)


@contextmanager
def _forgotten_on_error(load: Load) -> Iterator[None]:
    """Layers enter themselves in tables, where a second model would clash with them or reuse them."""
    from vllm.model_executor.layers.rotary_embedding import _ROPE_DICT

    compilation = load.config.compilation_config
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
