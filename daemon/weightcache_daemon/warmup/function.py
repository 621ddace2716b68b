"""Runs the user's warm-up function on a shard."""

import os
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist

from weightcache import WarmUpRequest
from weightcache.adapters import flashinfer
from weightcache.attachment import Attachment
from weightcache.caches import key_of
from weightcache.errors import WeightCacheError
from weightcache.protocol import messages as pb
from weightcache.protocol.sockets import SOCKET_DIR_VARIABLE
from weightcache.protocol.status import Untuned
from weightcache_daemon.engines import functions
from weightcache_daemon.errors import WarmUpError, summary
from weightcache_daemon.settings import WarmUp
from weightcache_daemon.warmup.tables import TUNED, Tables
from weightcache_daemon.warmup.tune import add_table


def warm(
    cache: Attachment, settings: WarmUp, order: pb.BuilderOrder, note: Callable[[str], None]
) -> pb.Tuning:
    """Returns the shard's tuning, with what the function has added."""
    function, tuning, key = str(settings.function), cache.manifest.preparation.tuning, cache.manifest.key
    request = WarmUpRequest(cache, key.component, key.rank, len(order.devices), settings.max_tokens)
    os.environ.pop(SOCKET_DIR_VARIABLE, None)  # an attach would wait for this very function
    if request.ranks > 1:
        _join_ranks(request, order)
    if not (tuning.verdict.status or tuning.verdict.reason == Untuned.NOTHING_TO_TUNE):
        _call(function, request)
        return tuning
    # Neither the function's path nor the weights' values bear on which kernels it runs.
    traits = {name: value for name, value in cache.manifest.fingerprint.traits.items() if name != "digest"}
    code = [function.rpartition(":")[2], functions.code_digest(function)]
    with _tuning(
        key_of([tuning.tables[:], code, key.component, traits, settings.max_tokens]), tuning, settings, note
    ):
        _call(function, request)
    return tuning


@contextmanager
def _tuning(name: str, tuning: pb.Tuning, settings: WarmUp, note: Callable[[str], None]) -> Iterator[None]:
    """Tunes the FlashInfer operations that run inside, unless a table has them already."""
    tables = Tables(settings, note)
    with flashinfer.watching() as seen:
        if origin := tables.reuse(name, lambda: None):
            yield
        else:
            for earlier in tuning.tables:
                tables.load(earlier)
            with flashinfer.tuning():
                yield
            if not seen.profiled:
                return
            tables.save(name, lambda: None)
    add_table(tuning, tables, name, origin or TUNED, seen.profiled)


def _call(function: str, request: WarmUpRequest) -> None:
    try:
        functions.find(function)(request)
        if request.cache.device.type == "cuda":
            torch.cuda.synchronize(request.cache.device)  # a kernel's error shows only now
    except (Exception, SystemExit) as error:
        if not isinstance(error, WeightCacheError):
            traceback.print_exc()
        raise WarmUpError(f"it raised {summary(error)}") from None


def _join_ranks(request: WarmUpRequest, order: pb.BuilderOrder) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    has_own_gpus = len(set(order.devices)) == request.ranks  # NCCL refuses two ranks on one
    backend = "cpu:gloo,cuda:nccl" if has_own_gpus else "gloo"
    dist.init_process_group(
        backend, f"file://{order.rendezvous}", rank=request.rank, world_size=request.ranks
    )
