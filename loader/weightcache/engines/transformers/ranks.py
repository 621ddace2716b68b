"""Tensor parallelism, through transformers' own plan."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
import xxhash

from weightcache.client.attachment import Attachment
from weightcache.errors import SettingsError
from weightcache.memory.slots import slots
from weightcache.protocol.fingerprint import origin


def distributed_config(options: dict[str, Any]) -> Any:
    """What `distributed_config`, or else `tp_plan` and `tp_size`, ask for. None for one process."""
    config = options.get("distributed_config")
    if config is None:
        config = {name: options[name] for name in ("tp_plan", "tp_size") if name in options}
        if config and dist.is_initialized():
            config.setdefault("tp_size", dist.get_world_size())
    if not config:
        return None
    from transformers.distributed.configuration_utils import DistributedConfig

    return DistributedConfig.from_dict(config) if isinstance(config, dict) else config


def own_rank() -> int:
    if dist.is_initialized():
        return int(dist.get_rank())
    if not os.environ.get("RANK", "").isdecimal():
        raise SettingsError("tensor parallelism needs a process group; use torchrun, or init_process_group")
    return int(os.environ["RANK"])


@contextmanager
def placed_on(device: torch.device) -> Iterator[None]:
    """transformers would take the GPU numbered LOCAL_RANK, and has no argument to say otherwise."""
    accelerator, local_rank = torch._C._get_accelerator, os.environ.get("LOCAL_RANK")
    torch._C._get_accelerator = lambda *_, **__: torch.device(device.type)
    os.environ["LOCAL_RANK"] = str(device.index or 0)
    try:
        yield
    finally:
        torch._C._get_accelerator = accelerator
        if local_rank is None:
            del os.environ["LOCAL_RANK"]
        else:
            os.environ["LOCAL_RANK"] = local_rank


def distribute(model: Any, config: Any, device: torch.device) -> Any:
    """Turn a blank model's parameters into blank shards, and add the hooks that join their results."""
    for slot in list(slots(model)):  # a plan names tied parameters one by one; `assign` ties them again
        if isinstance(slot.tensor, torch.nn.Parameter):
            setattr(slot.module, slot.attribute, torch.nn.Parameter(slot.tensor, slot.tensor.requires_grad))
    with placed_on(device):
        config, _, mesh = model.prepare_distribute_model(config, device_map=None)
        return model.maybe_distribute_model(model, config, mesh)


def all_agree(attachment: Attachment | None, device: torch.device) -> bool:
    """A collective call: whether the ranks all have one cached checkpoint, or all loaded from disk."""
    mine = torch.zeros(1, dtype=torch.int64, device=device)
    if attachment:
        mine.fill_(xxhash.xxh3_64_intdigest(origin(attachment.manifest.fingerprint).encode()) >> 1)
    everyones = [torch.empty_like(mine) for _ in range(dist.get_world_size())]
    dist.all_gather(everyones, mine)
    return all(torch.equal(each, mine) for each in everyones)
