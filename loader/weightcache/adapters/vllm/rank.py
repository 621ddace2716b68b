"""Starts as much of vLLM in a builder as it takes to load a shard or to tune on it."""

from __future__ import annotations

import gc
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NoReturn

import torch

from weightcache.adapters.vllm.load import Load, check_version, rank_group
from weightcache.adapters.vllm.load_format import Source, register
from weightcache.adapters.vllm.tuning import Tuner
from weightcache.errors import SettingsError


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
        # Importing the worker's class adapts torch to the platform.
        resolve_obj_by_qualname(config.parallel_config.worker_cls)
        with set_current_vllm_config(config):
            init_worker_distributed_environment(
                config, self.rank, self._address, self._local_rank, current_platform.dist_backend
            )
            init_workspace_manager(self.device)
            yield Load(config, config.model_config)
        torch.distributed.barrier(rank_group().cpu_group)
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
