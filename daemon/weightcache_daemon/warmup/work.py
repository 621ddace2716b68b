"""A builder's side of the orders that run kernels on a shard."""

from collections.abc import Callable, Sequence

from weightcache.attachment import map_shard
from weightcache.protocol import messages as pb
from weightcache.protocol.command_lines.dialects import PLUGIN
from weightcache_daemon.builder.orders import Action
from weightcache_daemon.settings import WarmUp, from_json
from weightcache_daemon.warmup import sharing


def follow(order: pb.BuilderOrder, descriptors: Sequence[int], note: Callable[[str], None]) -> pb.Tuning:
    """It maps the shard as an engine does, so that `vmm` and `memfd` weights cannot be written to."""
    from weightcache.adapters.flashinfer import working_on
    from weightcache_daemon.warmup import vllm_tuning
    from weightcache_daemon.warmup.function import warm
    from weightcache_daemon.warmup.tune import tune

    settings, cache = from_json(WarmUp, order.details), map_shard(order.resident, descriptors)
    sharing.create(settings.folder)  # again, as people clear caches
    try:
        with working_on(cache.device):
            if order.action == Action.TUNE and cache.traits.engine == PLUGIN:
                return vllm_tuning.tune(cache, order.rendezvous)
            if order.action == Action.TUNE:
                return tune(cache, settings, note)
            return warm(cache, settings, order, note)
    finally:
        sharing.open_up(settings.folder)
