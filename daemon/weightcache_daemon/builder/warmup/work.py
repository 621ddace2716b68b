"""A builder's side of the orders that run kernels on a shard."""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice

from weightcache.client.attachment import Attachment, map_shard
from weightcache.protocol import messages as pb
from weightcache_daemon.builder.orders import Action
from weightcache_daemon.builder.warmup import sharing
from weightcache_daemon.settings import WarmUp, from_json


def follow(
    order: pb.BuilderOrder, descriptors: Sequence[int], note: Callable[[str], None]
) -> pb.BuilderReport:
    """It maps the shard as an engine does, so that `vmm` and `memfd` weights cannot be written to."""
    from weightcache.tuning.flashinfer import working_on
    from weightcache_daemon.builder.warmup.function import probe, request_for, warm
    from weightcache_daemon.builder.warmup.tune import tune

    settings, (cache, *others) = from_json(WarmUp, order.details), _map_all(order, descriptors)
    sharing.create(settings.folder)  # again, as people clear caches
    try:
        with working_on(cache.runs_on):
            if order.action == Action.TUNE:
                return pb.BuilderReport(tuning=tune(cache, settings, note))
            request = request_for(cache, others, settings, order)
            if order.action == Action.PROBE:
                return pb.BuilderReport(probed=probe(request, settings))
            return pb.BuilderReport(tuning=warm(request, settings, note))
    finally:
        sharing.open_up(settings.folder)


def _map_all(order: pb.BuilderOrder, descriptors: Sequence[int]) -> Iterator[Attachment]:
    rest = iter(descriptors)
    for shard in (order.resident, *order.others):
        yield map_shard(shard, list(islice(rest, len(shard.manifest.segments) - len(shard.ipc_handles))))
