"""The figures, their targets and the table."""

import math
import os
from dataclasses import dataclass
from statistics import median
from typing import NamedTuple

from tests.scale.objects import ENGINES_EACH

_MEMORY_MIB = 300
_ADMISSION_MS = 50
_GATE_MS = 1000
_COST_RATIO = 1.5
_NOTES = """\
Real: the control plane, the controller, the webhook and two node agents.
Stand-ins: the nodes that take the caches' pods, their kubelet, and the keepers.
Requests are the API server's count. The leader's Lease requests count as neither requests nor writes."""


class Growth(NamedTuple):
    caches: int
    seconds: float
    cpu_seconds: float
    requests: int
    writes: int
    webhook_cpu_seconds: float
    agent_cpu_seconds: float
    admissions: list[float]
    peak_mib: float
    webhook_peak_mib: float
    agent_peak_mib: float

    def plus(self, later):
        """Costs add up, and a later peak covers the earlier one."""
        costs = (name for name in self._fields if not name.endswith("peak_mib"))
        return later._replace(**{name: getattr(self, name) + getattr(later, name) for name in costs})


class Rest(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_mib: float
    reads: int
    writes: int
    leases: int
    changes: int


@dataclass
class Figures:
    """Filled in step by step, so that a step which fails loses no earlier figure."""

    caches: int
    tenth: Growth | None = None
    full: Growth | None = None
    rest: Rest | None = None
    restart: Rest | None = None
    admission: list[float] | None = None
    unlabelled: list[float] | None = None
    creations: tuple[list[float], list[float]] | None = None
    gate: list[float] | None = None
    patch: list[float] | None = None
    last_peaks: list[float] | None = None


class Row(NamedTuple):
    label: str
    values: list
    target: str = ""
    met: bool = True


def p99(samples):
    return sorted(samples)[math.ceil(0.99 * len(samples)) - 1]


def _under(label, values, limit):
    return Row(label, values, f"under {limit}", max(values) < limit)


def _growth(*sizes):
    def each(pick):
        return [pick(size) for size in sizes]

    def linear(label, cost):
        costs = each(lambda size: cost(size) / size.caches)
        if len(costs) == 1:
            return Row(label, costs)
        ratio = costs[1] / costs[0]
        return Row(label, costs, f"ratio {ratio:.2f}, at most {_COST_RATIO}", ratio <= _COST_RATIO)

    yield Row("Caches", each(lambda size: size.caches))
    yield Row("  Engine pods", each(lambda size: size.caches * ENGINES_EACH))
    yield Row("  Time to converge (s)", each(lambda size: size.seconds))
    yield Row("  Controller's CPU (s)", each(lambda size: size.cpu_seconds))
    yield linear("    for each cache (ms)", lambda size: size.cpu_seconds * 1e3)
    yield Row("  Controller's API requests", each(lambda size: size.requests))
    yield Row("    of which writes", each(lambda size: size.writes))
    yield linear("    requests for each cache", lambda size: size.requests)
    yield _under("  Controller's peak memory (MiB)", each(lambda size: size.peak_mib), _MEMORY_MIB)
    yield _under("  Webhook's peak memory (MiB)", each(lambda size: size.webhook_peak_mib), _MEMORY_MIB)
    yield Row("  Webhook's CPU (s)", each(lambda size: size.webhook_cpu_seconds))
    yield Row("  A node agent's peak memory (MiB)", each(lambda size: size.agent_peak_mib))
    yield Row("  Both node agents' CPU (s)", each(lambda size: size.agent_cpu_seconds))
    yield Row("  Pod creation in the burst, p50 (ms)", each(lambda size: median(size.admissions)))
    yield Row("  Pod creation in the burst, p99 (ms)", each(lambda size: p99(size.admissions)))


def _rest(*windows):
    def each(field):
        return [getattr(window, field) for window in windows]

    yield Row("At full size", ["at rest", "restart"][: len(windows)])
    yield Row("  Window (s)", each("seconds"))
    yield Row("  Controller's CPU (s)", each("cpu_seconds"))
    yield _under("  Controller's peak memory (MiB)", each("peak_mib"), _MEMORY_MIB)
    yield Row("  Controller's reads", each("reads"))
    yield Row("  Controller's Lease requests", each("leases"))
    yield Row("  Controller's writes", each("writes"), "none", not any(each("writes")))
    yield Row("  Changes that watches saw", each("changes"), "none", not any(each("changes")))


def _rows(figures):
    if figures.tenth:
        yield from _growth(*filter(None, [figures.tenth, figures.full]))
    if figures.rest:
        yield from _rest(*filter(None, [figures.rest, figures.restart]))
    if figures.admission:
        both = figures.unlabelled, figures.admission
        yield Row(f"Pod creation, {len(figures.admission)} dry runs each", ["no label", "labelled"])
        plain, labelled = map(median, both)
        yield Row("  p50 (ms)", [plain, labelled], "at most twice", labelled <= 2 * plain)
        met = p99(figures.admission) < _ADMISSION_MS
        yield Row("  p99 (ms)", [*map(p99, both)], f"under {_ADMISSION_MS}", met)
    if figures.creations:
        labelled, plain = map(median, figures.creations)
        yield Row(f"Pod creation, {len(figures.creations[0])} real ones each", ["no label", "labelled"])
        yield Row("  p50 (ms)", [plain, labelled], "at most twice", labelled <= 2 * plain)
    if figures.gate:
        both = figures.patch, figures.gate
        yield Row(f"Ready keeper to last open gate, {len(figures.gate)} caches", ["one PATCH", "gates"])
        yield Row("  median (ms)", [*map(median, both)])
        yield Row("  most (ms)", [*map(max, both)], f"under {_GATE_MS}", max(figures.gate) < _GATE_MS)
    if figures.last_peaks:
        yield Row("At the end", ["controller", "webhook"])
        yield _under("  Peak memory (MiB)", figures.last_peaks, _MEMORY_MIB)


def show(figures):
    """Returns whether every target that was measured is met."""
    rows = list(_rows(figures))
    print(f"\n{len(os.sched_getaffinity(0))} cores, shared by the cluster and the driver.\n{_NOTES}\n")
    for label, values, target, met in rows:
        cells = "".join(f"{value:>11.1f}" if isinstance(value, float) else f"{value:>11}" for value in values)
        verdict = target and f"{'met:   ' if met else 'MISSED:'} {target}"
        print(f"{label:<42}{cells:<22}  {verdict}".rstrip(), flush=True)
    return all(row.met for row in rows)
