"""Calls into the vLLM wheel. Whatever would need a GPU has a stand-in, named as one."""

import dataclasses
import multiprocessing
import sys
import time
from importlib import import_module
from pathlib import Path
from types import ModuleType, SimpleNamespace
from unittest import mock

import programs
import torch


def _stand_in_for_kernels():
    flash = [f"vllm.vllm_flash_attn._vllm_fa{version}_C" for version in (2, 3)]
    sys.modules.update({name: ModuleType(name) for name in ["vllm._C_stable_libtorch", *flash]})
    torch.ops._C = mock.MagicMock()
    torch.library.register_fake = lambda *_, **__: lambda function: function


def _stand_in_for_gpus():
    """Eight H100s under vLLM's own CUDA platform, whose checks and defaults stay."""
    from vllm import platforms
    from vllm.platforms.cuda import NonNvmlCudaPlatform
    from vllm.platforms.interface import DeviceCapability

    class StandInPlatform(NonNvmlCudaPlatform):
        capability = DeviceCapability(9, 0)
        device_count = classmethod(lambda _: 8)
        get_device_capability = classmethod(lambda cls, device_id=0: cls.capability)
        get_device_name = classmethod(lambda _, device_id=0: "NVIDIA H100")
        get_device_total_memory = classmethod(lambda _, device_id=0: 80 << 30)
        get_device_uuid = classmethod(lambda _, device_id=0: f"GPU-{device_id}")

    platforms._current_platform = StandInPlatform()
    torch.accelerator.empty_cache = lambda: None
    _use_gpu(0)
    # It inspects a model's class in a new interpreter, which would have no stand-ins.
    import_module("vllm.model_executor.models.registry")._run_in_subprocess = lambda function: function()
    return StandInPlatform


def _use_gpu(index):
    torch.accelerator.current_device_index = lambda: index


_stand_in_for_kernels()
_Platform = _stand_in_for_gpus()

import uvloop  # noqa: E402
from vllm import AsyncEngineArgs  # noqa: E402
from vllm.entrypoints.cli import preload, serve  # noqa: E402
from vllm.model_executor.model_loader import get_model_loader  # noqa: E402
from vllm.model_executor.model_loader.weight_cache import daemon as ranks  # noqa: E402
from vllm.model_executor.model_loader.weight_cache import protocol, utils  # noqa: E402
from vllm.model_executor.model_loader.weight_cache.warmup_cache import flashinfer_autotune  # noqa: E402
from vllm.model_executor.warmup import flashinfer_autotune_cache as tables  # noqa: E402
from vllm.utils.argparse_utils import FlexibleArgumentParser  # noqa: E402

# Once here, or every call would.
for _name in (
    *(f"entrypoints.cli.{each}" for each in ("benchmark.main", "launch", "openai", "run_batch", "snapshot")),
    *(f"model_executor.models.{each}" for each in ("qwen3_moe", "llama_eagle")),
):
    import_module(f"vllm.{_name}")
_PARSERS = {
    role: command().subparser_init(FlexibleArgumentParser().add_subparsers())
    for role, command in {"daemon": preload.PreloadSubcommand, "engine": serve.ServeSubcommand}.items()
}


def flags(role):
    return programs.table(_PARSERS[role])


def key_fields():
    return [field.name for field in dataclasses.fields(protocol.WeightCacheKey)]


def daemon(words):
    """What `vllm preload` has parsed, and the ranks that it would start once all its checks have passed."""
    parsed, built = _plan(words)
    return {"parsed": parsed, "ranks": [_describe(rank) for rank in built]}


def engine(words):
    arguments, config = _configure(words)
    loader = get_model_loader(config.load_config)
    return {
        "parsed": vars(arguments),
        "key": dataclasses.asdict(utils.build_weight_cache_key(config, config.model_config)),
        "socket": loader._resolve_socket_path(),
        "fallback": loader.fallback,
    }


def start_daemon(words, hold):
    """The real one, whose ranks hold a stand-in for weights. They load for as long as `hold` exists."""

    def stand_in_load(rank):
        _use_gpu(rank.device_index)
        while Path(hold).exists():
            time.sleep(0.05)
        rank.state = protocol.WeightCacheState({"tensors": {}}, [], {}, {})

    ranks.WeightCacheDaemon.load_model = stand_in_load
    for step in ("warmup", "capture_state", "release_distributed"):
        setattr(ranks.WeightCacheDaemon, step, lambda _: None)
    forking = multiprocessing.get_context("fork")  # which keeps the stand-ins
    multiprocessing.get_context = lambda _=None: forking
    preload = import_module("vllm.entrypoints.cli.preload")
    start_health_server = preload._start_health_server

    def settled_health_server(*arguments):
        """A fork is not safe while its thread still imports."""
        server, thread = start_health_server(*arguments)
        while not server.started:
            assert thread.is_alive()
            time.sleep(0.05)
        return server, thread

    preload._start_health_server = settled_health_server
    return programs.in_background(words)


def attach(words, uid):
    """Where the engine's loader would take its weights from."""
    _, config = _configure(words)
    loader = get_model_loader(config.load_config)
    loader.state_timeout_s = 2  # five minutes otherwise
    loader._build_model, loader._fallback_load = lambda *_: "daemon", lambda *_: "disk"
    with mock.patch("os.getuid", return_value=uid):
        return loader.load_model(config, config.model_config)


def tunes(words, capability, has_flashinfer):
    """Whether the first rank would set out to autotune."""
    rank = _plan(words)[1][0]
    _Platform.capability = type(_Platform.capability)(*divmod(capability, 10))
    flashinfer_autotune.has_flashinfer = lambda: has_flashinfer
    _Platform.update_block_size_for_backend = programs.reached  # its first step
    try:
        flashinfer_autotune.FlashInferWarmupCache().warmup(rank, rank.d2d)
    except programs.Reached:
        return True
    return False


def table_paths(words):
    """Of the first rank's table, and of the root that it gives to FlashInfer's own store."""
    runner = SimpleNamespace(vllm_config=_plan(words)[1][0].vllm_config)
    with mock.patch("vllm.distributed.parallel_state.get_world_group") as stand_in_group:
        stand_in_group().rank_in_group = 0
        return tables.resolve_rank_flashinfer_autotune_file(
            runner
        ), tables.resolve_flashinfer_autotune_v2_root()


def cache_root():
    return import_module("vllm.envs").VLLM_CACHE_ROOT


def _plan(words):
    planned, real = [], preload.PreloadSubcommand.cmd

    def stand_in_process(target, args, kwargs, name):
        planned.append((args[:5], kwargs))
        return mock.Mock(start=programs.reached)

    context = mock.Mock(Process=stand_in_process)
    with (
        mock.patch("multiprocessing.get_context", return_value=context),
        mock.patch.object(preload.PreloadSubcommand, "cmd", side_effect=real) as command,
    ):
        programs.run(words)
    built = [
        ranks.WeightCacheDaemon(config, rank, local, rendezvous, folder, **rest)
        for (rank, local, config, rendezvous, folder), rest in planned
    ]
    return vars(command.call_args.args[0]), built


def _describe(rank):
    _use_gpu(rank.device_index)
    return {
        "rank": rank.global_rank,
        "gpu": rank.device_index,
        "is_draft": rank.is_draft,
        "rendezvous": rank.distributed_init_method,
        "transport": rank.backend_name,
        "socket": rank._socket_path,
        "seeding": rank.seed_config._asdict(),
        "key": dataclasses.asdict(rank.cache_key),
    }


def _configure(words):
    serve.run_headless = serve.run_multi_api_server = programs.reached
    uvloop.run = lambda server: programs.reached(server.cr_frame.f_locals["args"])
    (arguments,) = programs.run(words)
    return arguments, AsyncEngineArgs.from_cli_args(arguments).create_engine_config(
        headless=arguments.headless
    )
