"""A keeper's status as Prometheus metrics."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from weightcache.protocol import messages as pb
from weightcache.protocol.status import Result, stage_seconds

Samples = Iterable[tuple[Sequence[str], float]]
_MEASURED = (
    ("overhead_bytes", "after_bytes", "GPU memory beyond the weights, after the clean-up"),
    ("overhead_before_bytes", "before_bytes", "GPU memory beyond the weights, before the clean-up"),
    ("gpu_after_bytes", "device_after_bytes", "All memory in use on the GPU, after the clean-up"),
    ("gpu_before_bytes", "device_before_bytes", "All memory in use on the GPU, before the clean-up"),
)


def render(status: pb.Status) -> bytes:
    return generate_latest(_Metrics(status))


class _Metrics(Collector):
    def __init__(self, status: pb.Status) -> None:
        self._status = status

    def collect(self) -> Iterator[Metric]:
        status = self._status
        yield _gauge("ready", "Whether engines can attach", (), [((), status.ready)])
        yield _gauge("stage", "The stage that the keeper is in", ["stage"], [([status.stage], 1)])
        times = (([stage], seconds) for stage, seconds in stage_seconds(status).items())
        yield _gauge("stage_seconds", "How long each stage of the last load took", ["stage"], times)
        conditions = (([each.type, each.reason], each.status) for each in status.conditions)
        yield _gauge("condition", "Whether a condition holds", ["type", "reason"], conditions)
        yield _gauge("leases", "Open leases", (), [((), status.leases)])

        yield self._by_shard("resident_bytes", "The size of a shard's weights", lambda at: at.resident_bytes)
        yield self._by_shard("parked", "Whether a shard is parked in host memory", lambda at: at.parked)
        for name, field, text in _MEASURED:
            yield self._by_shard(name, text, partial(_measured, field))
        yield self._by_shard(
            "tuning_entries", "Entries in a shard's tuning table", lambda at: at.tuning.entries
        )
        yield self._by_shard(
            "tuning_profiled", "Tactics timed to make that table", lambda at: at.tuning.profiled
        )

        hits = sum(each.count for each in status.tallies if each.result == Result.HIT)
        yield CounterMetricFamily("weightcache_hits", "Attaches that got the cached weights", hits)
        yield self._by_reason("misses", "Attaches that wanted something else", Result.MISS)
        yield self._by_reason("fallbacks", "Loads from disk in place of an attach", Result.FALLBACK)
        yield self._by_reason("engine_restarts", "Restarts of vLLM inside its container", Result.RESTART)

    def _by_shard(self, name: str, text: str, read: Callable[[pb.ShardStatus], int | None]) -> Metric:
        samples = (
            ([shard.key.component, str(shard.key.rank), shard.key.generation, shard.device], value)
            for shard in self._status.shards
            if (value := read(shard)) is not None
        )
        return _gauge(name, text, ["component", "rank", "generation", "device"], samples)

    def _by_reason(self, name: str, text: str, result: str) -> Metric:
        family = CounterMetricFamily(f"weightcache_{name}", text, labels=["reason"])
        for each in self._status.tallies:
            if each.result == result:
                family.add_metric([each.reason], each.count)
        return family


def _measured(field: str, shard: pb.ShardStatus) -> int | None:
    return next((value for known, value in shard.clean_up.ListFields() if known.name == field), None)


def _gauge(name: str, text: str, labels: Sequence[str], samples: Samples) -> Metric:
    family = GaugeMetricFamily(f"weightcache_{name}", text, labels=labels)
    for values, value in samples:
        family.add_metric(values, value)
    return family
