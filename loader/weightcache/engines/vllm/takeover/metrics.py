"""What a takeover adds to vLLM's own metrics."""

from prometheus_client import Gauge, Histogram

PAUSES = Histogram(
    "weightcache_core_pause_seconds",
    "From the news of the death of vLLM's core until the next takes requests",
    buckets=(0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160),
)
# Registered only where a standby is asked for, so that a zero always means that one is missing.
STANDBY_READY = Gauge(
    "weightcache_standby_ready", "Whether vLLM's standby is ready to take over", registry=None
)
