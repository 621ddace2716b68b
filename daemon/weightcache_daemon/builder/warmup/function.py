"""Runs the user's warm-up function on a shard."""

import asyncio
import functools
import inspect
import os
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
import torch.distributed as dist

from weightcache import WarmUpRequest
from weightcache.client.attachment import Attachment
from weightcache.engines.arguments import ON_LOOPBACK
from weightcache.engines.custom import functions
from weightcache.errors import DeviceError, SettingsError, WeightCacheError, summary
from weightcache.memory import devices
from weightcache.protocol import messages as pb
from weightcache.protocol.manifest import engine_device
from weightcache.protocol.sockets import SOCKET_DIR_VARIABLE
from weightcache.protocol.status import Tuned, Untuned, untuned
from weightcache.tuning import flashinfer
from weightcache.tuning.caches import entries_in, key_of
from weightcache_daemon.builder.warmup import peaks
from weightcache_daemon.builder.warmup.tables import Tables
from weightcache_daemon.builder.warmup.tune import add_table, cause_in
from weightcache_daemon.errors import WarmUpError
from weightcache_daemon.settings import WarmUp


def request_for(
    cache: Attachment, others: Sequence[Attachment], settings: WarmUp, order: pb.BuilderOrder
) -> WarmUpRequest:
    """Also readies this process for the call."""
    key, caches = cache.manifest.key, {each.manifest.key.component: each for each in (cache, *others)}
    request = WarmUpRequest(
        cache, key.component, key.rank, len(order.devices), settings.max_tokens, order.size, caches
    )
    os.environ.pop(SOCKET_DIR_VARIABLE, None)  # an attach would wait for this very function
    if request.ranks > 1 and not dist.is_initialized():
        _join_ranks(request, order)
    if order.HasField("room_bytes") and devices.gpu_ids([engine_device(cache.manifest)]):
        peaks.Gauge(engine_device(cache.manifest)).limit(order.room_bytes)
    return request


def probe(request: WarmUpRequest, settings: WarmUp) -> pb.Probed:
    gpu = engine_device(request.cache.manifest)
    gauge = peaks.Gauge(gpu)
    baseline = gauge.reset()
    _call(str(settings.function), request)
    probed = pb.Probed(
        baseline_bytes=baseline,
        peak_bytes=gauge.peak(),
        moved_bytes={name: each.moved_bytes for name, each in request.caches.items()},
        capacity_bytes=devices.facts(gpu).capacity_bytes,
        compiled=peaks.has_compiled(),
    )
    gauge.reset()  # the next component's builder needs the room
    return probed


def warm(request: WarmUpRequest, settings: WarmUp, note: Callable[[str], None]) -> pb.Tuning:
    """Returns the shard's tuning, with what the function has added."""
    function, tuning = str(settings.function), request.cache.manifest.preparation.tuning
    may_tune = tuning.verdict.status or tuning.verdict.reason == Untuned.NOTHING_TO_TUNE
    call = functools.cache(lambda: _call(function, request))  # once, however far tuning gets
    try:
        if may_tune:
            _tune_through(call, request, tuning, settings, note)
    except WarmUpError:
        raise
    except Exception as error:  # FlashInfer's, which `autotune` decides on
        tuning.verdict.CopyFrom(untuned(Untuned.FAILED, summary(error)))
    call()
    if len(request.caches) > 1 and torch.cuda.is_initialized():
        torch.cuda.empty_cache()  # the next component's builder needs the room
    return tuning


def _tune_through(
    call: Callable[[], None],
    request: WarmUpRequest,
    tuning: pb.Tuning,
    settings: WarmUp,
    note: Callable[[str], None],
) -> None:
    """Tunes the FlashInfer operations that the function runs, unless a table has them already."""
    function, traits = str(settings.function), dict(request.cache.manifest.fingerprint.traits)
    del traits["digest"]  # neither the weights' values nor the function's path bear on its kernels
    code = [function.rpartition(":")[2], functions.code_digest(function)]
    name = key_of(
        [tuning.tables[:], code, request.component, traits, request.max_tokens, *_own_size(request)]
    )
    tables = Tables(settings, note)

    def check(table: Path) -> None:
        # Where tactics have failed, only a new entry shows that any has worked.
        if entries_in(table) < max(tuning.entries + bool(seen.error), 1):
            raise WeightCacheError(f"the table lacks the warm-up function's entries{cause_in(seen)}")

    with flashinfer.watching() as seen:
        origin = tables.reuse(name, check)
        if not origin:
            for earlier in tuning.tables:
                tables.load(earlier)
            with flashinfer.tuning():
                call()
            if not seen.profiled:
                return
            tables.save(name, check)
    add_table(tuning, request.cache, tables, name, origin or Tuned.HERE, seen.profiled)


def _own_size(request: WarmUpRequest) -> list[int]:
    """The usual size adds nothing to a table's name."""
    return [request.size] * (request.size != request.max_tokens)


def _call(function: str, request: WarmUpRequest) -> None:
    try:
        result = functions.find(function)(request)
        if inspect.iscoroutine(result):
            asyncio.run(result)
        elif inspect.isgenerator(result) or inspect.isasyncgen(result):
            raise SettingsError("it is a generator, so a call runs none of it; remove the yield")
        if request.cache.runs_on.type == "cuda":
            torch.cuda.synchronize(request.cache.runs_on)  # a kernel's error shows only now
    except (Exception, SystemExit) as error:
        if _is_out_of_gpu_memory(error):
            message = f"at size {request.size} it raised {summary(error)}"
            raise WarmUpError(message, reason=WarmUpError.NO_MEMORY) from None
        if isinstance(error, WeightCacheError):
            raise WarmUpError(summary(error)) from None
        traceback.print_exc()
        raise WarmUpError(f"it raised {summary(error)}") from None


def _is_out_of_gpu_memory(error: BaseException) -> bool:
    """torch's allocator, the loader, the runtime and its libraries each say it in their own way."""
    said = any(words in str(error) for words in ("CUDA error: out of memory", "_STATUS_ALLOC_FAILED"))
    return (
        said
        or isinstance(error, torch.OutOfMemoryError)
        or getattr(error, "reason", None) == DeviceError.OUT_OF_MEMORY
    )


def _join_ranks(request: WarmUpRequest, order: pb.BuilderOrder) -> None:
    os.environ.update(ON_LOOPBACK)
    has_own_gpus = len(set(order.devices)) == request.ranks  # NCCL refuses two ranks on one
    backend = "cpu:gloo,cuda:nccl" if has_own_gpus and request.cache.runs_on.type == "cuda" else "gloo"
    dist.init_process_group(
        backend, f"file://{order.rendezvous}", rank=request.rank, world_size=request.ranks
    )
