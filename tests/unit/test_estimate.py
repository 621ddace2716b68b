"""The schedule of probes, and the peak that is predicted from them."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from weightcache_daemon.keeper.placement.estimate import Estimate, Probe, blocking_size, estimate, next_size

sizes = st.integers(1, 1 << 20)
amounts = st.integers(0, 1 << 40)
fitted = st.builds(lambda size, base, above: Probe(size, base, base + above), sizes, amounts, amounts)
failed = st.builds(Probe, sizes, amounts, st.none())
probe_lists = st.lists(fitted | failed, max_size=6)


def schedule(first, fits):
    tried = []
    while (size := next_size(first, tried)) is not None:
        tried.append((size, fits(size)))
    return tried


@pytest.mark.parametrize(
    ("first", "fitting", "expected"),
    [
        (1024, {1024, 512, 256}, [1024, 512]),
        (1024, {512, 256}, [1024, 512, 256]),
        (1024, {256, 128}, [1024, 512, 256, 128]),
        (1024, {128}, [1024, 512, 256]),
        (1024, {1024}, [1024, 512, 256, 128]),
        (5, {5, 2}, [5, 2]),
        (2, set(), [2, 1]),
        (1, {1}, [1]),
    ],
)
def test_schedules(first, fitting, expected):
    assert [size for size, _ in schedule(first, fitting.__contains__)] == expected


@given(sizes, st.data())
def test_a_schedule_halves_and_ends_only_when_it_must(first, data):
    tried = schedule(first, lambda _: data.draw(st.booleans()))
    outcomes = "".join("y" if fits else "n" for _, fits in tried)
    assert [size for size, _ in tried] == [first >> step for step in range(len(tried))]
    assert tried[-1][0] >= 1
    assert outcomes[:-1].count("y") < 2
    assert "nnn" not in outcomes[:-1]
    assert outcomes.count("y") == 2 or outcomes.endswith("nnn") or tried[-1][0] == 1


@pytest.mark.parametrize(("workload", "expected"), [(511, None), (512, 512), (4096, 512)])
def test_the_smallest_failure_within_the_workload_blocks(workload, expected):
    probes = [Probe(1024, 0, None), Probe(512, 0, None), Probe(256, 0, 10)]
    assert blocking_size(probes, workload) == expected


@pytest.mark.parametrize(
    ("peaks", "workload", "expected"),
    [
        ({100: 1500, 50: 1400}, 400, Estimate(2100, "fitted to sizes 50 and 100")),
        ({100: 1500, 50: 1500}, 400, Estimate(1500, "fitted to sizes 50 and 100")),
        ({6: 1010, 3: 1000}, 7, Estimate(1014, "fitted to sizes 3 and 6")),  # rounded up
        ({100: 5000, 50: 2000}, 200, Estimate(11000, "fitted to sizes 50 and 100")),  # a negative constant
        ({100: 1400, 50: 1500}, 400, Estimate(3000, "scaled from size 100")),  # a negative slope
        ({100: 1500}, 400, Estimate(3000, "scaled from size 100")),
        ({200: None, 100: 1500}, 150, Estimate(1750, "scaled from size 100")),
        ({100: 1500, 50: 1400}, 100, Estimate(1500, "measured at size 100")),
        ({100: 1500, 50: 1400}, 75, Estimate(1500, "measured at size 100")),
        ({100: 1500, 50: 1400}, 10, Estimate(1400, "measured at size 50")),
        ({100: 1400, 50: 1500}, 75, Estimate(1500, "measured at size 100")),
        ({100: None}, 100, None),
        ({}, 100, None),
    ],
)
def test_estimates_over_a_baseline_of_1000(peaks, workload, expected):
    assert estimate([Probe(size, 1000, peak) for size, peak in peaks.items()], workload) == expected


@given(amounts, amounts, st.integers(0, 1 << 30), st.sets(sizes, min_size=1, max_size=3), sizes)
def test_a_line_is_never_underestimated_and_two_points_give_it_exactly(base, fixed, slope, probed, workload):
    def peak(size):
        return base + fixed + slope * size

    found = estimate([Probe(size, base, peak(size)) for size in probed], workload).peak_bytes
    assert found >= peak(workload)
    if len(probed) > 1 and workload >= max(probed):
        assert found == peak(workload)


@given(probe_lists, sizes)
def test_an_estimate_is_never_below_a_peak_within_the_workload(probes, workload):
    found = estimate(probes, workload)
    usable = [probe for probe in probes if probe.peak_bytes is not None]
    assert (found is None) == (not usable)
    assert all(found.peak_bytes >= probe.peak_bytes for probe in usable if probe.size <= workload)


@given(st.lists(fitted, min_size=1, max_size=4), st.lists(failed, max_size=3), sizes, st.data())
def test_neither_order_nor_failures_change_an_estimate(probes, failures, workload, data):
    mixed = data.draw(st.permutations(probes + failures))
    assert estimate(mixed, workload) == estimate(probes, workload)


@given(st.lists(fitted, min_size=1, max_size=4), sizes, sizes)
def test_beyond_the_probes_more_work_never_needs_less(probes, step, further):
    workload = max(probe.size for probe in probes) + step
    assert estimate(probes, workload + further).peak_bytes >= estimate(probes, workload).peak_bytes
