"""The controller's and the webhook's metrics."""

from collections.abc import Iterator

from prometheus_client import REGISTRY, Counter, Gauge, Histogram
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from weightcache_operator.api.status import Status

PORT = 8081
_PREFIX = "weightcache_operator_"

API_REQUESTS = Counter(_PREFIX + "api_requests", "Calls to the API server, without watches", ["method"])
RECONCILES = Counter(_PREFIX + "reconciles", "Reconciles", ["result"])
RECONCILE_SECONDS = Histogram(_PREFIX + "reconcile_seconds", "How long a reconcile takes")
LEADER = Gauge(_PREFIX + "leader", "Whether this controller may write")
ADMISSIONS = Counter(_PREFIX + "admissions", "Pods that the webhook has seen", ["result"])
ADMISSION_SECONDS = Histogram(_PREFIX + "admission_seconds", "How long the webhook takes over a pod")


class _Caches(Collector):
    def __init__(self) -> None:
        # By namespace and name.
        self.seen: dict[tuple[str, str], Status] = {}

    def collect(self) -> Iterator[GaugeMetricFamily]:
        def family(name: str, meaning: str, *more: str) -> GaugeMetricFamily:
            return GaugeMetricFamily(_PREFIX + name, meaning, labels=["cache_namespace", "cache", *more])

        conditions = family("cache_condition", "Whether a cache's condition holds", "type")
        replicas = family("cache_replicas", "A cache's replicas", "state")
        waiting = family("waiting_engines", "Engine pods that are not bound yet")
        for key, status in self.seen.copy().items():  # this runs in the server's thread
            for each in status.conditions:
                conditions.add_metric([*key, each.type], each.status == "True")
            replicas.add_metric([*key, "wanted"], status.wanted_replicas)
            replicas.add_metric([*key, "ready"], status.ready_replicas)
            waiting.add_metric(key, status.waiting_engines)
        yield from (conditions, replicas, waiting)


CACHES = _Caches()
REGISTRY.register(CACHES)
# From zero, or the first error would show in no rate.
for _result in ("ok", "error"):
    RECONCILES.labels(_result)
for _result in ("wired", "refused", "error"):
    ADMISSIONS.labels(_result)
