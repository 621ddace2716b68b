"""Which components move to the GPU."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from weightcache_daemon.keeper.placement.promotion import Candidate, GpuBudget, promote, reserve_bytes

GIB = 1 << 30
# Small numbers, so that ties and exact fits are common.
shares = st.dictionaries(st.sampled_from("ab"), st.integers(0, 40), min_size=1)
candidate_lists = st.lists(
    st.builds(Candidate, st.text("xyz", min_size=1, max_size=2), shares, st.integers(0, 4)),
    unique_by=lambda each: each.name,
)
gpu = st.builds(GpuBudget, st.integers(1, 150), st.integers(0, 60))
gpu_pairs = st.fixed_dictionaries({"a": gpu, "b": gpu})


def fits_beside(candidate, others, gpus):
    return all(
        gpus[name].used_bytes + sum(each.bytes_by_gpu.get(name, 0) for each in [candidate, *others])
        <= gpus[name].capacity_bytes - reserve_bytes(gpus[name].capacity_bytes)
        for name in candidate.bytes_by_gpu
    )


@pytest.mark.parametrize(("capacity", "reserve"), [(10, 2), (20, 4), (24, 4), (40, 4), (80, 8)])
def test_reserves(capacity, reserve):
    assert reserve_bytes(capacity * GIB) == reserve * GIB


@given(st.integers(0, 1 << 40), st.integers(0, 1 << 40))
def test_a_larger_gpu_has_no_less_reserve_and_no_less_room(capacity, more):
    assert capacity // 10 <= reserve_bytes(capacity) <= capacity // 5
    assert 0 <= reserve_bytes(capacity + more) - reserve_bytes(capacity) <= more


@pytest.mark.parametrize(
    ("used", "expected"),
    [(0, ("denoiser", "encoder", "decoder")), (7, ("denoiser", "decoder")), (8, ("denoiser",)), (21, ())],
)
def test_a_pipeline_on_a_gpu_of_24_gib(used, expected):
    parts = [("encoder", 7, 7), ("decoder", 1, 1), ("denoiser", 12, 12 * 30)]
    candidates = [Candidate(name, {"a": size * GIB}, saved * GIB) for name, size, saved in parts]
    assert promote(candidates, {"a": GpuBudget(24 * GIB, used * GIB)}) == expected


def test_one_full_gpu_holds_a_sharded_component_back():
    candidates = [Candidate("sharded", {"a": 50, "b": 50}, 100), Candidate("whole", {"a": 80}, 80)]
    assert promote(candidates, {"a": GpuBudget(100, 0), "b": GpuBudget(100, 31)}) == ("whole",)
    assert promote(candidates, {"a": GpuBudget(100, 0), "b": GpuBudget(100, 30)}) == ("sharded",)


def test_ties_go_to_the_smaller_and_then_by_name():
    candidates = [Candidate(name, {"a": size}, 5) for name, size in [("x", 2), ("z", 1), ("y", 1)]]
    assert promote(candidates, {"a": GpuBudget(100, 0)}) == ("y", "z", "x")


@given(candidate_lists, gpu_pairs)
def test_the_reserve_is_kept_and_the_best_come_first(candidates, gpus):
    by_name = {each.name: each for each in candidates}
    moved = [by_name.pop(name) for name in promote(candidates, gpus)]
    assert all(fits_beside(each, moved[:place], gpus) for place, each in enumerate(moved))
    assert moved == sorted(moved, key=lambda each: -each.saved_bytes)


@given(candidate_lists, gpu_pairs)
def test_none_is_passed_over_for_one_that_saves_less(candidates, gpus):
    names = promote(candidates, gpus)
    for passed in (each for each in candidates if each.name not in names):
        better = [
            each for each in candidates if each.name in names and each.saved_bytes >= passed.saved_bytes
        ]
        assert not fits_beside(passed, better, gpus)


@given(candidate_lists, gpu_pairs, st.data())
def test_the_order_of_the_input_does_not_matter(candidates, gpus, data):
    shuffled = data.draw(st.permutations(candidates))
    assert promote(shuffled, dict(reversed(gpus.items()))) == promote(candidates, gpus)
