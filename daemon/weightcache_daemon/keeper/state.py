"""Everything that a keeper knows."""

import asyncio
import re
import secrets
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Iterator
from contextlib import contextmanager

from weightcache.protocol import messages as pb
from weightcache.protocol.status import COUNTED_STAGES, Result, Stage
from weightcache_daemon.keeper.shards import Key, Shard
from weightcache_daemon.keeper.stages import NEXT, SETTLED

_REASON = re.compile(r"\w{0,64}", re.ASCII)
_MAX_TALLIES = 64


class State:
    """Belongs to the event loop's thread."""

    def __init__(self, components: Iterable[str]) -> None:
        self.stage = Stage.STARTING
        self.stage_times: list[pb.StageTime] = []
        self.progress: pb.Progress | None = None
        # What has ended this keeper.
        self.failure: pb.Failure | None = None
        self.configs = {component: pb.RunningConfig() for component in components}
        # Components that are being loaded, or wait to be.
        self.loading = set(self.configs)
        # Why a component's last load failed.
        self.problems: dict[str, pb.Failure] = {}
        # Components of which an engine has taken a shard for itself.
        self.released: set[str] = set()
        self.shards: dict[Key, Shard] = {}
        # New leases do not get these, and each is freed with its last lease.
        self.retired: set[Key] = set()
        # Each open lease's shard, by its ticket.
        self.tickets: dict[str, Key] = {}
        # Open Hold calls, each for engines that use the GPU with no lease.
        self.holds = 0
        # What engines have last said of the GPUs' memory, by connection.
        self.tenants: dict[object, pb.Tenant] = {}
        # The tickets of grants that went out before a look at the files, and have not proved right.
        self.unconfirmed: set[str] = set()
        # The conditions that the load in progress has settled so far, by type.
        self.reached: dict[str, pb.Condition] = {}
        # What engines have got, by result and reason.
        self.tallies: Counter[tuple[str, str]] = Counter()
        # By component, on the monotonic clock.
        self.last_used: dict[str, float] = {}
        # The most host memory that each component may take beside a GPU.
        self.host_bytes: dict[str, int] = {}
        # It is decided once.
        self.placement: pb.Placement | None = None
        # Every lease waits for this. Waking them all at each change would take the square of their number.
        self.draining = asyncio.Event()
        self._leases: Counter[Key] = Counter()
        self.began = self._stage_start = time.monotonic()
        self._changed = asyncio.Event()

    @property
    def ready(self) -> bool:
        return self.stage == Stage.READY

    def current(self, component: str) -> list[Shard]:
        """By rank."""
        keys = sorted(key for key in self.shards.keys() - self.retired if key.component == component)
        return [self.shards[key] for key in keys]

    def all_current(self) -> list[Shard]:
        return [shard for component in self.configs for shard in self.current(component)]

    def staying(self, replaced: Collection[str]) -> list[Shard]:
        """What would still take memory if those components were let go."""
        return [
            each for key, each in self.shards.items() if key.component not in replaced or self.leases_on(key)
        ]

    def is_parked(self, component: str) -> bool:
        return any(shard.parked_in for shard in self.current(component))

    def touch(self, component: str) -> None:
        self.last_used[component] = time.monotonic()
        self._notify()

    def leases_on(self, key: Key) -> int:
        return self._leases[key]

    def enter(self, stage: Stage) -> None:
        """It stays where it is if it may not, as when a load goes on while it drains."""
        if stage == self.stage or stage not in NEXT[self.stage]:
            return
        now = time.monotonic()
        if self.stage not in SETTLED:
            self.stage_times.append(pb.StageTime(stage=self.stage, seconds=now - self._stage_start))
        self.stage, self._stage_start = stage, now
        if stage in COUNTED_STAGES:
            self.progress = None
        if stage == Stage.DRAINING:
            self.draining.set()
        self._notify()

    def fail(self, failure: pb.Failure) -> None:
        self.failure = failure
        self.enter(Stage.FAILED)

    def configure(self, component: str, config: pb.RunningConfig) -> None:
        self.configs[component] = config
        self._notify()

    def advance(self, progress: pb.Progress) -> None:
        self.progress = progress
        self._notify()

    def forget_conditions(self) -> None:
        self.reached.clear()
        self._notify()

    def note_condition(self, condition: pb.Condition) -> None:
        self.reached[condition.type] = condition
        self._notify()

    def add_tally(self, tally: pb.Tally) -> None:
        """Engines choose the words, which become labels, so there are only so many."""
        key = tally.result, tally.reason
        if tally.result in Result.ALL:
            fits = _REASON.fullmatch(tally.reason) and (
                key in self.tallies or len(self.tallies) < _MAX_TALLIES
            )
            self.tallies[key if fits else (tally.result, "Other")] += 1

    def begin_load(self, component: str) -> None:
        self.loading.add(component)
        if self.stage in SETTLED:
            self.stage_times, self.reached = [], {}
            self.enter(Stage.RELOADING)

    def end_load(self, components: Iterable[str], problem: pb.Failure | None = None) -> None:
        for component in components:
            self.touch(component)
            self.loading.discard(component)
            if problem:
                self.problems[component] = problem
            else:
                self.problems.pop(component, None)
                self.released.discard(component)
        self._settle()

    def add(self, shard: Shard) -> None:
        self.shards[shard.key] = shard
        self._notify()

    def retire(self, key: Key) -> None:
        self.retired.add(key)
        self._free_unleased()

    def release(self, key: Key) -> None:
        self.retire(key)
        self.released.add(key.component)
        self._settle()

    @contextmanager
    def lease(self, key: Key) -> Iterator[str]:
        ticket = secrets.token_hex(16)
        self.tickets[ticket] = key
        self._leases[key] += 1
        self._notify()
        try:
            yield ticket
        finally:
            del self.tickets[ticket]
            self.unconfirmed.discard(ticket)
            self._leases -= Counter([key])
            if key in self.shards:
                self.touch(key.component)
            self._free_unleased()

    @contextmanager
    def hold(self) -> Iterator[None]:
        self.holds += 1
        try:
            yield
        finally:
            self.holds -= 1
            self._notify()

    def set_tenant(self, connection: object, tenant: pb.Tenant | None) -> None:
        if tenant is None:
            del self.tenants[connection]
        else:
            self.tenants[connection] = tenant
        self._notify()

    def confirm(self, ticket: str) -> None:
        self.unconfirmed.remove(ticket)
        self._notify()

    def next_change(self) -> asyncio.Event:
        return self._changed

    async def changes(self) -> AsyncIterator[None]:
        """Yields at once and after each change. A slow reader skips to the latest."""
        while True:
            changed = self._changed
            yield
            await changed.wait()

    async def until(self, holds: Callable[[], object]) -> None:
        while not holds():
            await self._changed.wait()

    def _settle(self) -> None:
        if not self.loading:
            self.enter(Stage.STALE if self.problems else Stage.RELEASED if self.released else Stage.READY)
        self._notify()

    def _free_unleased(self) -> None:
        for key in self.retired - self._leases.keys():
            self.retired.remove(key)
            self.shards.pop(key).free()
        self._notify()

    def _notify(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()
