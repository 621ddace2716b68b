"""What the next core is told of the last one's blocks, with vLLM's own block pool."""

import itertools
from types import SimpleNamespace

import pytest
import torch

from tests.vllm.servers import Site
from weightcache.engines.vllm.takeover.kv import estate, journal, room
from weightcache.engines.vllm.takeover.kv.tail import Tail
from weightcache.memory import devices


def test_a_block_whose_request_is_preempted_as_it_is_planned_has_no_entry(monkeypatch):
    monkeypatch.syspath_prepend(Site.stand_in)  # this import settles vLLM's platform for the whole process
    from vllm.v1.core.block_pool import BlockPool

    pool = BlockPool(4, True, 16)

    def schedule():
        for block in (blocks := pool.get_new_blocks(2)):
            pool._insert_block_hash(bytes([block.block_id]) * 36, block, 16)
        pool.free_blocks(blocks[:1])
        return SimpleNamespace()

    manager = SimpleNamespace(block_pool=pool, coordinator=SimpleNamespace(single_type_managers=[]))
    with journal.new_file(4) as file:
        entries = journal.Journal(file)
    entries.follow(scheduler := SimpleNamespace(kv_cache_manager=manager, schedule=schedule))
    scheduler.schedule()
    assert (entries.tags() != 0).tolist() == [block.ref_cnt > 0 for block in pool.blocks]
    assert entries.tags().any()


def test_a_block_that_is_lent_between_two_steps_is_not_sealed_and_comes_back_empty(monkeypatch):
    monkeypatch.syspath_prepend(Site.stand_in)
    from vllm.v1.core.block_pool import BlockPool

    pool = BlockPool(5, True, 16)
    manager = SimpleNamespace(block_pool=pool, coordinator=SimpleNamespace(single_type_managers=[]))
    scheduler = SimpleNamespace(kv_cache_manager=manager, schedule=SimpleNamespace, running=[])
    with journal.new_file(5) as file:
        journal.Journal(file).follow(scheduler)
    for block in (blocks := pool.get_new_blocks(4)):
        pool._insert_block_hash(bytes([block.block_id]) * 36, block, 16)
    (tail := Tail(SimpleNamespace(scheduler=scheduler, deferred_step=None), 5)).begin_at(3)
    assert not tail.is_vacant()
    pool.free_blocks(blocks)
    assert (tail.is_vacant(), pool.get_num_free_blocks(), pool.get_usage()) == (True, 2, 0)
    assert [*getattr(scheduler.schedule(), journal.UNSEALED)] == [1, 2]
    tail.begin_at(5)
    assert (pool.get_num_free_blocks(), [each.block_hash for each in blocks[2:]]) == (4, [None, None])


@pytest.mark.parametrize(("share", "fits"), [(None, False), (0.9, False), (0.5, True)])
def test_beside_kv_memory_that_is_not_shared_a_standby_needs_half_of_the_gpu(share, fits):
    config = SimpleNamespace(cache_config=SimpleNamespace(gpu_memory_utilization=share))
    assert estate.begin(SimpleNamespace(vllm_config=config)) == fits


def test_weights_that_are_still_loading_do_not_count_as_a_cores_own(monkeypatch):
    used = {"gpu": 0}
    monkeypatch.setenv(room.VARIABLE, "1")
    monkeypatch.setattr(room, "used_bytes", used.copy)
    monkeypatch.setattr(room, "await_build", lambda: used.update(gpu=16))
    room.note_use(worker := SimpleNamespace())
    assert worker.weightcache_used_before == {"gpu": 16}


@pytest.mark.parametrize(("attach", "step", "graphs"), [*itertools.permutations([1, 2, 5])])
def test_a_standby_has_room_for_the_greatest_of_its_peaks(monkeypatch, attach, step, graphs):
    used = {(gpu := devices.current_id()): 16}
    monkeypatch.setenv(room.VARIABLE, "1")
    monkeypatch.setattr(room, "_load_peaks", [])
    monkeypatch.setattr(room, "used_bytes", used.copy)
    monkeypatch.setattr(torch.cuda, "max_memory_reserved", lambda: attach)
    worker = SimpleNamespace(weightcache_used_before=used.copy())
    used[gpu] += 3
    room.note_load()
    room.note_profile(worker)
    used[gpu] += graphs + 7
    cache = SimpleNamespace(physical_bytes=7, reserved_headroom_bytes=step)
    assert room.for_a_standby(worker, cache) == 3 + 5 + room._SPARE_BYTES


def test_an_heirs_profile_allows_for_memory_that_a_dying_core_frees():
    start, seen = SimpleNamespace(free_memory=5, total_memory=80), []
    worker = SimpleNamespace(init_snapshot=start, requested_memory=60)
    worker.determine_available_memory = lambda: seen.extend([start.free_memory, worker.requested_memory])
    room.profile_while_others_leave(SimpleNamespace(worker=worker))
    free, budget = seen
    # vLLM asserts that no more is free than at the start, and takes the difference from its budget.
    assert (free >= start.total_memory, budget - free) == (True, 60 - 5)
    assert (start.free_memory, worker.requested_memory) == (5, 60)
