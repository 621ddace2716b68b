"""One rank's share of the KV memory. The core calls these functions in each of its workers.

A block's seal is its checksum plus the tag of its entry in the journal. The GPU writes it after the block,
in the same stream, so a step that is cut short or faults leaves no seal that holds.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from io import FileIO
from typing import Any
from unittest import mock

import torch

from weightcache.engines.ranks.attaching import attached_to
from weightcache.engines.vllm.hooks import hook
from weightcache.engines.vllm.takeover.kv import room, sizes, vault
from weightcache.engines.vllm.takeover.kv.journal import UNSEALED
from weightcache.memory import huge_pages

_SEAL_BYTES = 8


class Share:
    def __init__(self, worker: Any) -> None:
        from weightcache.engines.vllm.takeover.kv.kernels import Blocks

        self.cache = worker.model_runner.extensible_kv_cache
        self.name, self.device = f"rank {worker.rank}", worker.device
        self.blocks, self.torch_limit = Blocks(self.cache), 0
        self._seal_memory = type(self.cache.buffer)(_SEAL_BYTES * self.cache.capacity_blocks, self.device)
        self.seals = self._seal_memory.full_view().view(torch.int64)

    @property
    def layout(self) -> tuple[list[int], list[int]]:
        return self.cache.segment_offsets, self.cache.segment_strides

    def back(self, top: int, ends: tuple[int, ...], is_new: bool) -> None:
        """Every core asks for the same allocations, in the same order, and last for those that may go."""
        self._seal_memory.resize_segments_([top * _SEAL_BYTES], is_new)
        for count in ends:
            self.cache.buffer.resize_segments_([count * each for each in self.cache.segment_strides], is_new)
        self.cache.num_committed_blocks = ends[-1]

    @contextmanager
    def deposited(self) -> Iterator[None]:
        """Afterwards the vault has a descriptor for each allocation that is mapped, and no other."""
        driver, (value, held) = hook("get_vmm_driver")(), vault.get(self.name)
        with ExitStack() as opened:
            allocate, files = driver.create, [*map(opened.enter_context, held)][: self._allocations]

            def create_and_export(size: int, device: int, *_: Any) -> int:
                handle: int = allocate(size, device, hook("BY_DESCRIPTOR"))
                files.append(opened.enter_context(FileIO(driver.export_fd(handle))))
                return handle

            with mock.patch.object(driver, "create", create_and_export):
                yield
            vault.put(self.name, value, files[: self._allocations])

    @property
    def _allocations(self) -> int:
        return int(self._seal_memory.num_physical_chunks + self.cache.buffer.num_physical_chunks)

    def seal(self, tags: dict[int, int]) -> None:
        rows = torch.tensor([[*tags], [*tags.values()]], pin_memory=self.device.type == "cuda")
        ids, values = rows.to(self.device, non_blocking=True)
        self.seals.index_copy_(0, ids, self.blocks.checksums(ids) + values)

    def check(self, tags: torch.Tensor) -> None:
        """Does not wait for the GPU."""
        tags = tags.to(self.device)
        self._is_whole, ids = torch.zeros_like(tags, dtype=torch.bool), tags.nonzero().flatten()
        self._is_whole[ids] = self.blocks.checksums(ids) + tags[ids] == self.seals[ids]

    def keep_whole(self) -> torch.Tensor:
        """The others are cleared, as attention reads past a context's end, and a NaN there would spread."""
        verdicts = self._is_whole.cpu()
        self.blocks.clear((~self._is_whole).nonzero().flatten())
        return verdicts


def can_share(worker: Any) -> bool:
    from weightcache.engines.vllm.takeover.kv.kernels import Blocks

    return attached_to() is not None and Blocks.fit(worker.model_runner.extensible_kv_cache)


def prepare(worker: Any) -> None:
    """Before the warm-up, after which vLLM reports each kernel that is compiled."""
    share = worker.weightcache_share = Share(worker)
    # The null block is all that has memory so far.
    with mock.patch.object(share, "seals", torch.zeros(2, dtype=torch.int64, device=share.device)):
        share.seal({0: 0})
        share.check(torch.ones(1, dtype=torch.int64))
        share.keep_whole()


def profile_as_heir(worker: Any) -> None:
    """Within the first core's limit, so that a standby's start never takes what the active one counts on."""
    (_, limit, _), files = vault.get(f"rank {worker.rank}")
    for file in files:
        file.close()
    room.limit_torch(worker.device, limit)
    room.profile_while_others_leave(worker)


def create(worker: Any, top: int, ends: tuple[int, ...]) -> None:
    share = worker.weightcache_share
    limit = share.cache.torch_memory_limit
    share.cache.release_physical()
    vault.put(share.name, (share.layout, limit, worker.weightcache_budget), [])
    with share.deposited():
        share.back(top, ends, True)
    _serve(worker, top, limit)


def resize(worker: Any, count: int) -> bool:
    share = getattr(worker, "weightcache_share", None)
    with share.deposited() if share else nullcontext():
        return sizes.resize(worker, count)


def inherit(worker: Any, top: int, ends: tuple[int, ...]) -> None:
    """Maps the active core's memory ahead. After its warm-up, a standby runs no kernel until its turn."""
    share, driver = worker.weightcache_share, hook("get_vmm_driver")()
    (layout, share.torch_limit, worker.weightcache_budget), files = vault.get(share.name)
    with ExitStack() as opened:
        held = [*map(opened.enter_context, files)]
        if layout != share.layout:
            raise RuntimeError("this core lays out its KV cache in another way than the last")
        share.cache.release_physical()
        handles = (int(driver.import_fd(each.fileno())) for each in held)
        with mock.patch.object(driver, "create", side_effect=handles):
            share.back(top, ends, False)


def prepare_to_die(_worker: Any) -> None:
    """A standby has to wait for this process's end."""
    huge_pages.gather_meanwhile()


def adopt(worker: Any, tags: Sequence[int]) -> None:
    """Only once the last writer has gone."""
    share = worker.weightcache_share
    _serve(worker, len(tags), share.torch_limit)
    share.check(torch.as_tensor(tags[: share.cache.num_committed_blocks]))


def keep_whole(worker: Any) -> Any:
    """After `adopt`. Says which of the blocks that have memory are."""
    return worker.weightcache_share.keep_whole().numpy()


def _serve(worker: Any, count: int, torch_limit: int) -> None:
    share, execute = worker.weightcache_share, worker.execute_model

    def seal_and_execute(step: Any, *rest: Any) -> Any:
        if tags := getattr(step, UNSEALED, None):
            share.seal(tags)
        return execute(step, *rest)

    worker.execute_model = seal_and_execute
    share.cache.set_torch_memory_limit(torch_limit)
    sizes.extend(worker, count)
