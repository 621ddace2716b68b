"""Moves components that nobody leases to host memory, and back. A copy goes only once the other is whole."""

import asyncio
import logging
import math
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial

from weightcache.errors import DeviceError, SettingsError, UnavailableError, WeightCacheError
from weightcache.memory.devices.host import HOST_ID
from weightcache.memory.transports import PINNED
from weightcache.protocol import messages as pb
from weightcache.protocol.status import Stage, describe_moves
from weightcache.tasks import all_of, first_of, within
from weightcache_daemon.keeper.builds.exporters import Exporters
from weightcache_daemon.keeper.builds.pool import BuilderPool
from weightcache_daemon.keeper.placement.capacities import Capacities, bytes_by_device
from weightcache_daemon.keeper.shards import Shard
from weightcache_daemon.keeper.state import State
from weightcache_daemon.settings import Parking

log = logging.getLogger(__name__)

_GRACE_SECONDS = 2.0  # for the last engine to finish dying
_RETRY_SECONDS = 60.0


class Parker:
    def __init__(
        self,
        settings: Parking,
        state: State,
        capacities: Capacities,
        exporters: Exporters,
        lock: asyncio.Lock,
    ) -> None:
        """Whoever changes the shards holds `lock`."""
        self._settings = settings
        self._state = state
        self._capacities = capacities
        self._exporters = exporters
        self._lock = lock
        self._wanted: Counter[str] = Counter()

    @contextmanager
    def wanting(self, component: str) -> Iterator[None]:
        """As good as a lease, for an engine that is about to get one."""
        self._wanted[component] += 1
        try:
            yield
        finally:
            self._wanted[component] -= 1
            self._state.touch(component)

    async def park(self, component: str) -> list[pb.Outcome]:
        async with self._lock:
            shards = self._state.current(component)
            if not shards or any(shard.parked_in for shard in shards):
                return [pb.Outcome(key=shard.manifest.key) for shard in shards]
            if not shards[0].is_on_gpu:
                raise SettingsError(f"{component} lives in host memory, so there is nothing to park")
            if not (outcomes := await self._park(component)):
                raise UnavailableError(f"{component} is in use; stop its engines first", reason="Leased")
            return outcomes

    async def wake(self, component: str) -> list[pb.Outcome]:
        if self._state.is_parked(component):
            await first_of(
                self._state.until(partial(self._may_wake, component)), asyncio.sleep(_GRACE_SECONDS)
            )
        async with self._lock:
            shards = self._state.current(component)
            if not self._state.is_parked(component):
                return [pb.Outcome(key=shard.manifest.key) for shard in shards]
            try:
                return await self._wake(component, shards)
            except WeightCacheError as error:
                log.info("Cannot wake %s: %s", component, error)
                raise UnavailableError(f"{component} stays parked: {error}", reason=error.reason) from None

    async def make_room(self, needed: Mapping[str, int], spared: Collection[str]) -> None:
        """Park the least recently used until that fits, as far as any can go. The caller holds the lock."""
        while self._could_fit(needed, spared):
            crowded = self._capacities.crowded(needed, self._held(without=spared))
            if not (idle := self._idle(crowded, spared)):
                return
            try:
                await self._park(idle[0])
            except WeightCacheError as error:
                if self._capacities.lack(needed, self._held(without=spared)):
                    raise
                log.warning("Cannot park %s, so engines have less than the reserve: %s", idle[0], error)
                return

    async def wake_beside(self, needed: Counter[str]) -> None:
        """Those for which nothing need give way. The caller holds the lock."""
        for component in filter(self._state.is_parked, self._state.configs):
            shards = self._state.current(component)
            if not self._capacities.crowded(needed + bytes_by_device(shards, awake=True), self._held()):
                try:
                    await self._move(shards)
                except WeightCacheError as error:
                    log.warning("Cannot wake %s: %s", component, error)

    async def park_the_idle(self) -> None:
        """Runs for good."""
        seconds, state = self._settings.idle_seconds, self._state
        not_before: dict[str, float] = {}

        def due(component: str) -> float:
            return max(state.last_used.get(component, 0) + (seconds or 0), not_before.get(component, 0))

        while seconds is not None and state.stage != Stage.DRAINING:
            changed = state.next_change()
            async with self._lock:
                component = min(self._idle(None, state.loading), key=due, default=None)
                left = due(component) - time.monotonic() if component else math.inf
                if component and left <= 0:
                    try:
                        await self._park(component)
                    except WeightCacheError as error:
                        log.warning("Cannot park %s: %s", component, error)
                        not_before[component] = time.monotonic() + _RETRY_SECONDS
                    continue
            with suppress(asyncio.TimeoutError):
                await within(changed.wait(), min(left, _RETRY_SECONDS))

    async def _park(self, component: str) -> list[pb.Outcome]:
        """Nothing if it is in use. Until the copy is whole, an engine still gets the one on the GPU."""
        shards, used = self._state.current(component), self._state.last_used.get(component)

        def is_free() -> bool:
            untouched = used == self._state.last_used.get(component)
            return untouched and not self._is_in_use(component) and shards == self._state.current(component)

        if not is_free():
            return []
        try:
            outcomes = await self._move(shards, PINNED, is_free)
        except WeightCacheError as error:
            if error.reason == DeviceError.OUT_OF_MEMORY:
                raise
            log.info("Parking %s in pageable memory, which is slower to wake: %s", component, error)
            outcomes = await self._move(shards, "memfd", is_free)
        if outcomes:
            log.info("Parked %s: %s", component, describe_moves([each.move for each in outcomes]))
        return outcomes

    async def _wake(self, component: str, shards: Sequence[Shard]) -> list[pb.Outcome]:
        needed = bytes_by_device(shards, awake=True)
        await self.make_room(needed, [component])
        if lack := self._capacities.lack(needed, self._held()):
            users = self._users(needed)
            advice = f"stop the engines of {', '.join(users) or 'older copies'}, or park them"
            if any(self._wanted[each] for each in users):
                advice = f"wake fewer at once, or {advice}"
            raise DeviceError(f"{lack}; {advice}", reason=DeviceError.OUT_OF_MEMORY)
        while True:
            try:
                outcomes = await self._move(shards)
                break
            except WeightCacheError as error:  # engines and strangers take memory too
                idle = self._idle(needed, [component]) if self._settings.takes_turns else []
                if error.reason != DeviceError.OUT_OF_MEMORY or not idle:
                    raise
                await self._park(idle[0])
        self._state.touch(component)
        log.info("Woke %s: %s", component, describe_moves([each.move for each in outcomes]))
        return outcomes

    async def _move(
        self, shards: Sequence[Shard], transport: str = "", may_switch: Callable[[], bool] = lambda: True
    ) -> list[pb.Outcome]:
        """Every rank or none. With no `transport`, each goes back to its own."""
        start, total = time.monotonic(), sum(shard.size for shard in shards)
        use = pb.HostUse(held_bytes=self._held()[HOST_ID], needed_bytes=total)
        async with BuilderPool() as pool:
            moves = await all_of(pool.move(at, transport or at.manifest.transport, use) for at in shards)
            copies = await pool.hand_over()
        took = time.monotonic() - start
        if not may_switch():
            await self._free(copies)
            return []
        for copy in copies:
            self._state.add(copy)
            self._exporters.watch(copy)
        await self._free(shards)
        return [
            pb.Outcome(
                key=shard.manifest.key,
                move=pb.Move(bytes=shard.size, copy_seconds=seconds, start_seconds=took - seconds),
            )
            for shard, (_, seconds) in zip(shards, moves, strict=True)
        ]

    async def _free(self, shards: Sequence[Shard]) -> None:
        for shard in shards:
            shard.free()
        await self._exporters.reap()

    def _may_wake(self, component: str) -> bool:
        needed = bytes_by_device(self._state.current(component), awake=True)
        is_roomy = not self._capacities.lack(needed, self._held())
        return is_roomy or not self._state.is_parked(component) or self._could_fit(needed, [component])

    def _could_fit(self, needed: Mapping[str, int], spared: Collection[str]) -> bool:
        """If all that can give way did."""
        rest = self._held(without=[*spared, *self._idle(needed, spared)])
        return self._settings.takes_turns and not self._capacities.lack(needed, rest)

    def _held(self, without: Collection[str] = ()) -> Counter[str]:
        return bytes_by_device(self._state.staying(without))

    def _idle(self, gpus: Collection[str] | None, spared: Collection[str]) -> list[str]:
        """Those that could be parked, the least recently used first."""
        found = (each for each in self._users(gpus) if each not in spared and not self._is_in_use(each))
        return sorted(found, key=lambda each: self._state.last_used.get(each, 0))

    def _users(self, gpus: Collection[str] | None) -> list[str]:
        return [
            component
            for component in self._state.configs
            if any(
                shard.is_on_gpu and (gpus is None or shard.manifest.device in gpus)
                for shard in self._state.current(component)
            )
        ]

    def _is_in_use(self, component: str) -> bool:
        shards = self._state.current(component)
        return bool(self._wanted[component]) or any(self._state.leases_on(shard.key) for shard in shards)
