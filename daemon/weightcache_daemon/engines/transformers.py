"""The tensors of a transformers model after loading: renamed, fused, cast and tied.

The model is loaded on the host, where most tensors stay mapped from their files, so the GPU only
ever holds the one copy.
"""

import contextlib
from pathlib import Path
from typing import Any

import transformers

from weightcache.adapters.slots import dtype_name, slots
from weightcache.adapters.transformers import describe
from weightcache_daemon.engines.base import Weights
from weightcache_daemon.engines.tensors import extents_of
from weightcache_daemon.errors import InvalidModelError
from weightcache_daemon.sources.checkpoint import CONFIG_FILE, Checkpoint, read_json

VERSION = transformers.__version__
_AS_STORED = "or use the safetensors engine for the tensors as stored"


def load(checkpoint: Checkpoint) -> Weights:
    model = _load_model(checkpoint)
    tensors = {slot.name: slot.tensor for slot in slots(model) if not slot.tensor.is_meta}
    return Weights(extents_of(tensors), dtype_name(model.config.dtype), describe(model))


def _load_model(checkpoint: Checkpoint) -> Any:
    folder = checkpoint.folder
    if checkpoint.config is None:
        raise InvalidModelError(
            f"the transformers engine needs a folder with a {CONFIG_FILE}; give one, {_AS_STORED}"
        )
    settings = read_json(checkpoint.config)
    if settings.get("quantization_config"):
        raise InvalidModelError(
            f"{folder} is quantized, which the transformers engine does not support; "
            f"give an unquantized model, {_AS_STORED}"
        )
    transformers.logging.disable_progress_bar()
    *guesses, last = _model_classes(settings)
    for model_class in guesses:
        with contextlib.suppress(InvalidModelError):
            return _load_as(model_class, folder)
    return _load_as(last, folder)


def _load_as(model_class: Any, folder: Path) -> Any:
    try:
        model, report = model_class.from_pretrained(
            folder,
            dtype="auto",
            use_safetensors=True,
            trust_remote_code=False,
            ignore_mismatched_sizes=True,  # so that the report names them
            output_loading_info=True,
        )
    except Exception as error:  # transformers raises all kinds
        cause = str(error).strip().partition("\n")[0]
        raise InvalidModelError(
            f"transformers cannot load {folder} ({cause}); mend it, {_AS_STORED}"
        ) from None
    # transformers fills these with random values and carries on.
    if unfilled := sorted({*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}):
        raise InvalidModelError(
            f"{folder} has no tensor of the right shape for {unfilled[0]} ({len(unfilled)} in all); "
            f"check that {CONFIG_FILE} belongs to these weights, {_AS_STORED}"
        )
    return model


def _model_classes(settings: dict[str, Any]) -> list[Any]:
    """The class that the config names, or else those to try in turn."""
    for name in settings.get("architectures") or ():
        found = getattr(transformers, name, None)
        if isinstance(found, type) and issubclass(found, transformers.PreTrainedModel):
            return [found]
    return [transformers.AutoModelForSeq2SeqLM, transformers.AutoModelForCausalLM, transformers.AutoModel]
