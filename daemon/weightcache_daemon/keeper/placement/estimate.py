"""Predicts a workload's peak of GPU memory from warm-ups at other sizes. No I/O."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile

_POINTS = 2
_ATTEMPTS = 3


@dataclass(frozen=True)
class Probe:
    """One rank's measurement of one warm-up."""

    size: int
    # In use before the warm-up began.
    baseline_bytes: int
    # Includes the baseline. None if the warm-up ran out of memory.
    peak_bytes: int | None


@dataclass(frozen=True)
class Estimate:
    peak_bytes: int
    # Follows the figure in a message: "9 GiB, fitted to sizes 512 and 1024".
    method: str


def next_size(first: int, tried: Sequence[tuple[int, bool]]) -> int | None:
    """The size to probe next, given each size so far and whether it fitted. None when done."""
    outcomes = [fitted for _, fitted in tried]
    failures_in_a_row = len(list(takewhile(lambda fitted: not fitted, reversed(outcomes))))
    if sum(outcomes) >= _POINTS or failures_in_a_row >= _ATTEMPTS:
        return None
    size = min(size for size, _ in tried) // 2 if tried else first
    return size if size >= 1 else None


def blocking_size(probes: Sequence[Probe], workload: int) -> int | None:
    """The smallest size that ran out of memory, of those that engines will run."""
    failed = (probe.size for probe in probes if probe.peak_bytes is None and probe.size <= workload)
    return min(failed, default=None)


def estimate(probes: Sequence[Probe], workload: int) -> Estimate | None:
    """None if no probe fitted. Failures are for `blocking_size` to judge."""
    peaks: dict[int, int] = {}
    for probe in probes:
        if probe.peak_bytes is not None:
            peaks[probe.size] = max(probe.peak_bytes, peaks.get(probe.size, 0))
    if not peaks:
        return None

    # Engines run the smaller sizes too, so a peak that was seen at one is a floor.
    floor = max((peak for size, peak in peaks.items() if size <= workload), default=0)
    if (bound := min((size for size in peaks if size >= workload), default=None)) is not None:
        return Estimate(max(peaks[bound], floor), f"measured at size {bound}")

    large, *smaller = sorted(peaks, reverse=True)
    if smaller and (rise := peaks[large] - peaks[smaller[0]]) >= 0:
        # A negative constant stays: raising it to zero would flatten the line.
        growth = _divide_up(rise * (workload - large), large - smaller[0])
        return Estimate(max(peaks[large] + growth, floor), f"fitted to sizes {smaller[0]} and {large}")

    # One point, or a falling line, which is noise: take all above the baseline to grow with the size.
    baseline = min(floor, *(probe.baseline_bytes for probe in probes if probe.peak_bytes is not None))
    return Estimate(baseline + _divide_up((floor - baseline) * workload, large), f"scaled from size {large}")


def _divide_up(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)
