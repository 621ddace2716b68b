"""A scheduler's KV cache, in a server that has a standby or is one."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any
from unittest import mock

import torch

from weightcache.client import turn
from weightcache.engines.ranks.attaching import attached_to
from weightcache.engines.sglang.hooks import hook
from weightcache.engines.sglang.takeover.lineage import Lineage
from weightcache.memory import devices, huge_pages
from weightcache.memory.reservations import Reservation
from weightcache.protocol.status import format_bytes

log = logging.getLogger("sglang.weightcache")

TAG = "kv_cache"
_CONTEXT_GIB = 1
_LEAST_BYTES = 1 << 20


def leave_room(lineage: Lineage) -> None:
    """The standby needs a CUDA context, and as much as SGLang leaves for its own graphs and activations."""
    budget, measure = hook("kv_budget"), hook("free_gib")

    def smaller_budget(sizing: Any, before_load: float) -> Any:
        if sizing.post_capture_kv_active or not attached_to():
            log.warning("There is no standby: it needs cached weights, and a KV cache sized before capture")
            return budget(sizing, before_load)
        room = before_load * (1 - hook("get_schedule")().mem_fraction_static) + _CONTEXT_GIB
        log.info("Keeping %s free for a standby", format_bytes(int(room * 2**30)))
        huge_pages.gather_meanwhile()  # as that has to wait for this process's end

        def measure_and_note(*given: Any, **named: Any) -> Any:
            lineage.free_before_load[sizing.gpu_id] = before_load
            free = lineage.free_for_kv[sizing.gpu_id] = measure(*given, **named) - room
            return free

        with mock.patch.object(hook("sizing"), "get_available_gpu_memory", measure_and_note):
            return budget(sizing, before_load)

    hook("sizing").KVCacheConfigurator._profile_available_bytes = smaller_budget


def size_as_the_active(lineage: Lineage) -> None:
    """What is free now says nothing, as the active server holds its KV cache."""
    budget = hook("kv_budget")

    def same_budget(sizing: Any, _: float) -> Any:
        free = lineage.free_for_kv[sizing.gpu_id]
        with mock.patch.object(hook("sizing"), "get_available_gpu_memory", return_value=free):
            return budget(sizing, lineage.free_before_load[sizing.gpu_id])

    hook("sizing").KVCacheConfigurator._profile_available_bytes = same_budget


def hold_back(await_turn: Callable[[], object]) -> None:
    """Takes the place of SGLang's memory saver, for which it marks all that may lose its contents."""
    reservations: list[Reservation] = []
    usual = (saver := hook("idle_memory_saver")).resume

    def pause(_: Any, tag: str) -> None:
        for each in reservations:
            each.release()
        huge_pages.gather_meanwhile()

    def resume(_: Any, tag: str) -> None:
        saver.resume = usual  # a client can ask for it too
        await_turn()
        began, size = time.monotonic(), format_bytes(sum(each.bytes.nbytes for each in reservations))
        turn.leave_if_outdated()
        with torch.inference_mode():  # in which they may have been made
            while reservations:
                reservations.pop().fill()
        torch.get_device_module(hook("get_device")().device).synchronize()  # for SGLang's other streams
        log.info("Took %s of KV memory in %.3f s", size, time.monotonic() - began)

    saver.region = lambda _, tag, *__, **___: _Reserving(reservations) if tag == TAG else nullcontext()
    saver.pause, saver.resume = pause, resume


class _Reserving(torch.overrides.TorchFunctionMode):
    """Tables of indices keep memory of their own, since a warm-up follows what it has written there.

    So do floats from `empty`, in which DeepSeek V4's compressor keeps a row that is not zero.
    """

    def __init__(self, reservations: list[Reservation]) -> None:
        super().__init__()
        self._reservations = reservations

    def __torch_function__(self, make: Any, _: Any, given: Sequence[Any] = (), named: Any = None) -> Any:
        named = named or {}
        is_blank = make.__name__ in ("zeros", "empty") or (make.__name__ == "full" and given[1:] == (0,))
        if (
            is_blank
            and (kind := torch.device(named.get("device") or "cpu").type) == hook("get_device")().device
        ):
            like = make(*given, **named | {"device": "meta"})
            holds_values = like.itemsize == 1 or (like.is_floating_point() and make.__name__ != "empty")
            if holds_values and like.nbytes >= _LEAST_BYTES:
                device = devices.find(devices.current_id() if kind == "cuda" else kind)
                self._reservations.append(Reservation(device, like.nbytes))
                return self._reservations[-1].bytes.view(like.dtype).view(like.shape)
        return make(*given, **named)
