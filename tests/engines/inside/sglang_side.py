"""Calls into the SGLang wheel. Whatever would need a GPU has a stand-in, named as one."""

import argparse
import multiprocessing
import sys
import tempfile
import time
from contextlib import suppress
from importlib import import_module
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import programs
import transformers


class _StandInPackages:
    """For those that import only beside a CUDA build of torch."""

    NAMES = ("torchvision", "sgl_kernel")

    def find_spec(self, name, *_):
        return ModuleSpec(name, self, is_package=True) if name.partition(".")[0] in self.NAMES else None

    def create_module(self, spec):
        return mock.MagicMock(__spec__=spec, __path__=[])

    def exec_module(self, module):
        pass


def _stand_in_for_gpus():
    from sglang.srt import platforms

    class StandInPlatform(platforms.CudaSRTPlatform):
        def get_device_uuid(self, device_id=0):
            return f"00000000-0000-0000-0000-{device_id:012}"  # as torch prints one

        def get_device_capability(self, device_id=0):
            return import_module("sglang.srt.platforms.device_mixin").DeviceCapability(9, 0)

        def get_torch_distributed_backend_str(self):
            return "gloo"

        def set_device(self, device):
            pass

    platforms._current_platform = StandInPlatform()


transformers.utils.is_torchvision_available()  # it remembers, and so leaves the stand-in alone
sys.meta_path.append(_StandInPackages())
_stand_in_for_gpus()

from sglang.srt import environ, server_args  # noqa: E402
from sglang.srt.arg_groups.model_override_base import resolving_view  # noqa: E402
from sglang.srt.configs.device_config import DeviceConfig  # noqa: E402
from sglang.srt.configs.load_config import LoadConfig  # noqa: E402
from sglang.srt.configs.model_config import ModelConfig  # noqa: E402
from sglang.srt.weight_cache import daemon as ranks  # noqa: E402
from sglang.srt.weight_cache import ipc_loader, schema, transport  # noqa: E402

# It would import hundreds of models.
_MODELS = {path.stem for path in Path(environ.__file__).with_name("models").glob("*.py")}
environ.envs.SGLANG_DISABLED_MODEL_ARCHS.set(",".join(_MODELS - {"qwen3_moe"}))
# Once here, or every call would.
for _name in ("cli.serve", "launch_server", "srt.weight_cache.config", "srt.models.registry"):
    import_module(f"sglang.{_name}")
_LOAD = ranks.WeightCacheDaemon.load
_PARSER = argparse.ArgumentParser()
server_args.ServerArgs.add_cli_args(_PARSER)


def flags(role):
    parser = argparse.ArgumentParser(parents=[_PARSER], add_help=False)
    if role == "daemon":
        ranks.WeightCacheDaemonArgs.add_cli_args(parser)
    return programs.table(parser)


def key_fields():
    return schema.LoadSpec.__struct_fields__


def daemon(words):
    """What the daemon has resolved, and the ranks that it would start once all its checks have passed."""
    planned = []

    def stand_in_process(target, args):
        planned.append(ranks.WeightCacheDaemon(*args))
        return mock.Mock()

    def waits_for_ranks(_):
        programs.reached(sys._getframe(1).f_locals["timeout"])

    with (
        mock.patch("multiprocessing.get_context", return_value=mock.Mock(Process=stand_in_process)),
        mock.patch("time.sleep", waits_for_ranks),
        # A daemon that takes itself for a single rank would load in this process.
        mock.patch("sglang.srt.utils.kill_itself_when_parent_died", side_effect=AssertionError("one rank")),
    ):
        (timeout,) = programs.run(_on_stand_in(words))
    return {
        "parsed": _resolved(planned[0].server_args) | {"timeout": timeout},
        "ranks": [
            {
                "rank": rank.pp_rank * rank.tp_size + rank.tp_rank,
                "gpu": rank.gpu_id,
                "rendezvous": rank.dist_init_method,
                "transport": rank.transport_name,
                "socket": rank.socket_path,
                "ready_file": rank.ready_path,
            }
            for rank in planned
        ],
    }


def engine(words):
    return {"parsed": _resolved(_configure(words))}


def start_daemon(words, hold):
    """The real one, whose ranks hold a stand-in for weights. They load for as long as `hold` exists."""
    forking = multiprocessing.get_context("fork")  # which keeps the stand-ins

    def stand_in_process(target, args):
        rank_class = target.__globals__["WeightCacheDaemon"]  # it runs as __main__
        rank_class.load = stand_in_load
        return forking.Process(target=target, args=args)

    def stand_in_load(rank):
        _load_no_weights(rank, f"{hold}.rendezvous")
        while Path(hold).exists():
            time.sleep(0.05)

    multiprocessing.get_context = lambda _=None: SimpleNamespace(Process=stand_in_process)
    return programs.in_background(_on_stand_in(words))


def attach(words, uid):
    """Where the loader of an engine with one rank would take its weights from."""
    given = _configure(words)
    with tempfile.TemporaryDirectory() as folder:
        # An engine's rank needs the same process groups and settings as a daemon's.
        _load_no_weights(ranks.WeightCacheDaemon(given, 0, 0, 0), f"{folder}/rendezvous")
        loader = ipc_loader.WeightCacheModelLoader(LoadConfig(), weight_cache_mode=given.weight_cache_mode)
        loader._load_zero_copy_mode = lambda *_: programs.reached("daemon")
        loader._fallback_load = lambda *_: programs.reached("disk")
        try:
            with mock.patch("os.getuid", return_value=uid):
                loader.load_model(
                    model_config=ModelConfig.from_server_args(given), device_config=DeviceConfig("cuda", 0)
                )
        except programs.Reached as end:
            return end.args[0]


def cache_root():
    return environ.third_party_cache_defaults()["TILELANG_CACHE_DIR"]


def _load_no_weights(rank, rendezvous):
    """Its own loading, with every check, up to where it would read the checkpoint."""
    rank.dist_init_method = f"file://{rendezvous}"  # over TCP it would listen on every address
    stand_in_transport = transport.TorchIpcTransportBackend()
    with (
        mock.patch.object(ranks, "create_daemon_transport_backend", return_value=stand_in_transport),
        mock.patch.object(rank, "_initialize_eplb_expert_location_metadata"),  # a table on the GPU
        mock.patch("torch.cuda.memory_reserved", programs.reached),
        suppress(programs.Reached),
    ):
        _LOAD(rank)


def _configure(words):
    stand_in_server = SimpleNamespace(launch_server=programs.reached)
    sys.modules["sglang.srt.entrypoints.http_server"] = stand_in_server
    (given,) = programs.run(_on_stand_in(words))
    given.check_server_args()
    return given


def _on_stand_in(words):
    return [*words, "--device=cuda"]  # which it would find out from torch


def _resolved(given):
    view = resolving_view(given)
    return {action.dest: getattr(view, action.dest, None) for action in _PARSER._actions}
