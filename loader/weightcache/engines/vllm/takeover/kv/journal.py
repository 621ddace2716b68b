"""The prefix hash of each cached block, in memory that outlives the scheduler.

An entry's tag is the sum of its words. It goes into the block's seal, so an entry that is torn, or newer than
the block's content, matches no seal.
"""

from __future__ import annotations

import mmap
import os
import struct
import time
from io import FileIO
from typing import Any

import numpy as np
from numpy.typing import NDArray

# The attribute of a step in which the ranks get the blocks that earlier steps have filled, with their tags.
UNSEALED = "weightcache_unsealed"
# A moment, which makes each entry unique, the length of the prefix, and its hash.
_ENTRY, _WORDS = struct.Struct("qq48p"), struct.Struct("8q")
# Their blocks hold attention's keys and values, and never change once they are cached.
_PLAIN_MANAGERS = {"FullAttentionManager", "SlidingWindowManager", "ChunkedLocalAttentionManager"}


def new_file(blocks: int) -> FileIO:
    file = FileIO(os.memfd_create("weightcache-journal"))
    os.truncate(file.fileno(), blocks * _ENTRY.size)
    return file


def has_plain_blocks(scheduler: Any) -> bool:
    managers = scheduler.kv_cache_manager.coordinator.single_type_managers
    return {type(each).__name__ for each in managers} <= _PLAIN_MANAGERS


class Journal:
    def __init__(self, file: FileIO) -> None:
        self._memory = mmap.mmap(file.fileno(), 0)
        self._entries = np.frombuffer(self._memory, np.int64).reshape(-1, _ENTRY.size // 8)

    def tags(self) -> NDArray[np.int64]:
        """Zero for a block with no entry."""
        return np.asarray(self._entries.sum(1))

    def restore(self, pool: Any) -> None:
        """The ends of the longest contexts are the first to be evicted, as they cost the least."""
        ids = np.flatnonzero(self.tags())
        ids = ids[np.argsort(-self._entries[ids, 1])]
        blocks = [pool.blocks[each] for each in ids.tolist()]
        pool.touch(blocks)
        for block, (_, tokens, key) in zip(
            blocks, _ENTRY.iter_unpack(self._entries[ids].tobytes()), strict=True
        ):
            pool._insert_block_hash(key, block, tokens)
        pool.free_blocks(blocks)

    def forget(self, pool: Any, is_damaged: NDArray[np.bool_]) -> None:
        pool.evict_blocks(set(np.flatnonzero(self.tags() * is_damaged).tolist()))
        self._entries[is_damaged] = 0

    def follow(self, scheduler: Any) -> None:
        if not has_plain_blocks(scheduler):
            return
        pool, schedule = scheduler.kv_cache_manager.block_pool, scheduler.schedule
        insert, remove, reset = (
            pool._insert_block_hash,
            pool._remove_cached_block_hashes,
            pool.reset_prefix_cache,
        )
        unsealed: dict[int, int] = {}

        def insert_and_note(key: bytes, block: Any, num_tokens: int | None) -> None:
            if block.block_hash is None and num_tokens:
                _ENTRY.pack_into(
                    self._memory, at := block.block_id * _ENTRY.size, time.monotonic_ns(), num_tokens, key
                )
                unsealed[block.block_id] = _wrapped(sum(_WORDS.unpack_from(self._memory, at)))
            insert(key, block, num_tokens)

        def remove_and_note(block: Any) -> Any:
            self._entries[block.block_id] = 0
            return remove(block)

        def reset_and_note() -> bool:
            if is_done := bool(reset()):
                self._entries[:] = 0
            return is_done

        def schedule_with_seals(*arguments: Any, **options: Any) -> Any:
            nonlocal unsealed
            # A block gets its hash when the step that fills it is planned, so the step after that seals it.
            # One that has lost its hash since may have been lent, and then has no memory to read.
            filled = {block: tag for block, tag in unsealed.items() if pool.blocks[block].block_hash}
            unsealed = {}
            setattr(step := schedule(*arguments, **options), UNSEALED, filled)
            for block in unsealed:
                if not pool.blocks[block].ref_cnt:  # its request was preempted, so this step will not fill it
                    self._entries[block] = 0
            return step

        pool._insert_block_hash, pool._remove_cached_block_hashes = insert_and_note, remove_and_note
        pool.reset_prefix_cache, scheduler.schedule = reset_and_note, schedule_with_seals


def _wrapped(number: int) -> int:
    return (number + 2**63) % 2**64 - 2**63
