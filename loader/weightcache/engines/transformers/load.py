"""The tensors of a transformers model after loading: renamed, fused, cast, tied and sharded.

The model is loaded on the host, where most tensors stay mapped from their files, so the GPU only
ever holds the one copy. transformers sees only tensors and JSON that we have read, so it cannot
pick an adapter or another stray file.
"""

import contextlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.modeling_utils import load_state_dict

from weightcache.checkpoint.checkpoint import digest_of_files
from weightcache.checkpoint.files import ADAPTER_FILE, CONFIG_FILE, Files
from weightcache.client.publication import publish
from weightcache.engines.stored.extents import extents_of
from weightcache.engines.stored.job import Job, Weights
from weightcache.engines.stored.mapped import MappedCheckpoint
from weightcache.engines.transformers import choice, origins, spares
from weightcache.engines.transformers.ranks import placed_on
from weightcache.errors import InvalidModelError, WeightCacheError, explained_by, out_of_memory
from weightcache.memory.slots import dtype_name
from weightcache.protocol.fingerprint import Traits

_AS_STORED = "or use the safetensors engine for the tensors as stored"
# Weights that a model changes in place when it first runs, by model type.
_WRITTEN_TO = {"rwkv": ("*.attention.output.weight", "*.feed_forward.value.weight")}
_GUESSES = ("AutoModelForSeq2SeqLM", "AutoModelForCausalLM", "AutoModel")


def load(job: Job) -> Weights:
    files, chosen = job.checkpoint.files, job.choices
    settings = _settings(files, chosen.trust_remote_code)
    runs_code = chosen.trust_remote_code and settings.get("auto_map")
    code = digest_of_files(files.folder, files.code) if runs_code else None
    transformers.logging.disable_progress_bar()
    with _clean_copy(files, code) as folder, _as_rank(job) as options, explained_by(partial(_explain, files)):
        _check_choice(files, chosen.variant)
        mapped = MappedCheckpoint(job.checkpoint)
        stored = _unpickled(files) if files.are_pickled else mapped.tensors
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=bool(code))
        stored_dtype = choice.stored_dtype(files, chosen.variant)
        own_dtype = dtype_name(config.dtype or stored_dtype)
        data = {"config": json.dumps(config.to_dict()), "own_dtype": own_dtype, "stored_dtype": stored_dtype}
        options |= {"config": config, "dtype": chosen.dtype or own_dtype}
        model, absent = _load_model(_model_classes(config, folder if code else None), stored, options, files)
        routes, unused = origins.route(model, stored)
        is_whole = len(chosen.devices) == 1
        spare = spares.for_other_classes(model, config, stored, unused) if unused and is_whole else {}
    own = publish(model, writable=_WRITTEN_TO.get(config.model_type, ()))
    # Each engine makes its own values for what the checkpoint lacks.
    tensors = {name: tensor for name, tensor in own.tensors.items() if name not in absent}
    spare = {key: tensor for key, tensor in spare.items() if key not in own.tensors}
    routes |= {key: origins.Origin(key) for key in spare}
    extents = extents_of(replace(own, tensors=tensors | spare), chosen.writable)
    data |= {"class": type(model).__name__, "origins": origins.encode([*tensors, *spare], routes)}
    if (generation := choice.generation_settings(files.folder)) is not None:
        data["generation_config"] = json.dumps(generation)
    if (files.folder / ADAPTER_FILE).exists():
        data["has_adapter"] = "true"
    traits = Traits(
        code_digest=code,
        engine_version=transformers.__version__,
        architecture=type(model).__name__,
        dtype=dtype_name(model.config.dtype),
    )
    return Weights(mapped.from_files(extents), traits, data)


def _check_choice(files: Files, variant: str) -> None:
    chosen = choice.chosen_files(files.folder, variant)
    ours = set(map(os.path.normpath, files.weights))
    if chosen and (other := min(chosen.weights.keys() ^ ours, default=None)):
        raise InvalidModelError(
            f"transformers and WeightCache disagree on whether {files.folder / other} is part of the model; "
            "save it again with save_pretrained"
        )


def _unpickled(files: Files) -> dict[str, torch.Tensor]:
    """`weights_only` lets a file make tensors and plain containers, and run nothing."""
    loaded = (load_state_dict(files.folder / name, weights_only=True) for name in files.weights)
    return {key: tensor for each in loaded for key, tensor in each.items()}


def _settings(files: Files, trust_remote_code: bool) -> dict[str, Any]:
    settings = files.json(CONFIG_FILE)
    if settings is None:
        raise InvalidModelError(
            f"the transformers engine needs a folder with a {CONFIG_FILE}; give one, {_AS_STORED}"
        )
    if settings.get("quantization_config"):
        raise InvalidModelError(
            f"{files.folder} is quantized, which the transformers engine does not support; "
            f"give an unquantized model, {_AS_STORED}"
        )
    is_known = str(settings.get("model_type")) in transformers.CONFIG_MAPPING
    if settings.get("auto_map") and not (is_known or trust_remote_code):
        raise InvalidModelError(
            f"{files.folder} needs its own code; read that and pass --trust-remote-code, {_AS_STORED}"
        )
    return settings


@contextlib.contextmanager
def _clean_copy(files: Files, code_digest: str | None) -> Iterator[Path]:
    """A folder with the config as plain UTF-8, and the model's code if that may run."""
    with tempfile.TemporaryDirectory(prefix="weightcache") as scratch:
        folder = Path(scratch, f"model_{code_digest}")  # transformers keeps modules by this name
        folder.mkdir()
        (folder / CONFIG_FILE).write_text(json.dumps(files.json(CONFIG_FILE)))
        for name in files.code if code_digest else ():
            shutil.copyfile(files.folder / name, folder / name)
        yield folder


@contextlib.contextmanager
def _as_rank(job: Job) -> Iterator[dict[str, Any]]:
    """The options that make a load give this rank's shard."""
    ranks = len(job.choices.devices)
    if ranks == 1:
        yield {}
        return
    from transformers.distributed.configuration_utils import DistributedConfig

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{job.rendezvous}", rank=job.rank, world_size=ranks)
    with placed_on(torch.device("cpu")):
        yield {"distributed_config": DistributedConfig(tp_size=ranks, tp_plan="auto")}
    dist.barrier()
    dist.destroy_process_group()


def _explain(files: Files, error: Exception) -> WeightCacheError:
    cause = " ".join(str(error).split())[:300]
    return out_of_memory(error) or InvalidModelError(
        f"transformers cannot load {files.folder} ({cause}); mend it, {_AS_STORED}"
    )


def _model_classes(config: Any, code_folder: Path | None) -> list[Any]:
    """Those to try in turn, from the one that the config names."""
    named = config.architectures or []
    if code_folder:
        own = [path for auto, path in config.auto_map.items() if auto.startswith("AutoModel")]
        if paths := [path for path in own if path.rpartition(".")[2] in named] or own:
            return [get_class_from_dynamic_module(path, code_folder) for path in paths]
    classes = [getattr(transformers, name, None) for name in named]
    classes = [each for each in classes if getattr(each, "config_class", None) is type(config)]
    mappings = [getattr(transformers, name)._model_mapping for name in _GUESSES]
    guesses = [mapping[type(config)] for mapping in mappings if type(config) in mapping]
    return list(
        dict.fromkeys([*classes[:1], *(each[0] if isinstance(each, tuple) else each for each in guesses)])
    )


def _load_model(
    classes: list[Any], stored: Mapping[str, torch.Tensor], options: dict[str, Any], files: Files
) -> tuple[Any, set[str]]:
    """The first that the checkpoint fills, and the weights for training that it lacks."""
    failures = []
    for model_class in classes:
        model, report = model_class.from_pretrained(
            None,
            state_dict=dict(stored),
            use_kernels=False,  # those are code from the hub
            ignore_mismatched_sizes=True,  # so that the report names them
            output_loading_info=True,
            **options,
        )
        # transformers fills these with random values and carries on.
        misshapen = {name for name, *_ in report["mismatched_keys"]}
        absent = set(filter(origins.TRAINING_ONLY.search, report["missing_keys"]))
        if not (unfilled := sorted({*report["missing_keys"], *misshapen} - absent)):
            return model, absent
        failures.append(unfilled)
        if misshapen:  # the config is another model's, even if some part of it fits
            break
    unfilled = failures[0] if failures else ["a known class"]
    raise InvalidModelError(
        f"{files.folder} has no tensor of the right shape for {unfilled[0]} ({len(unfilled)} in all); "
        f"check that {CONFIG_FILE} belongs to these weights, {_AS_STORED}"
    )
