"""The keepers of a model that spans nodes build it together, as their engines' ranks wait for each other."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import TypeVar

from weightcache.tasks import cancel
from weightcache_daemon.keeper.builds.rounds import FollowerNode, LeaderNode, Round, RoundEndedError
from weightcache_daemon.settings import NodePlace

log = logging.getLogger(__name__)

T = TypeVar("T")
# Returns once every node has come as far.
KeepPace = Callable[[], Awaitable[None]]
_POLL_SECONDS = 0.05


class Nodes:
    def __init__(self, place: NodePlace, group: LeaderNode | FollowerNode) -> None:
        self.place = place
        self._group = group
        self._round = Round("")
        self._attendance: asyncio.Task[None] | None = None
        self._is_building = False

    async def together(self, key: str, build: Callable[[KeepPace], Awaitable[T]]) -> T:
        """Starts `build` again whenever another node does. `key` must be the same on all."""
        self._is_building = True
        try:
            while True:
                attendance = await self._attend(Round(key))
                work = asyncio.ensure_future(build(self._keep_pace))
                try:
                    await asyncio.wait([work, attendance], return_when=asyncio.FIRST_COMPLETED)
                    if work.done():
                        return (
                            work.result()
                        )  # the round goes on, as others may not have heard of its last step
                    attendance.result()
                except RoundEndedError as error:
                    log.info("Starting again with the other nodes: %s", error)
                finally:
                    await cancel(work)
        except BaseException:
            await self.close()
            raise
        finally:
            self._is_building = False

    async def stand_by(self, rebuild: Callable[[], None]) -> None:
        """Runs for good. Calls `rebuild` while another node needs a build."""
        while True:
            this = self._round
            if not self._is_building and (not self._attendance or self._attendance.done()):
                await self._attend(Round("", loaded_here=True))
            elif this.started.is_set() and not (this.key or this.loaded_everywhere.is_set()):
                rebuild()
            await asyncio.sleep(5 * _POLL_SECONDS)

    async def close(self) -> None:
        await cancel(*filter(None, [self._attendance]))

    async def _attend(self, this: Round) -> asyncio.Task[None]:
        await self.close()
        self._round, self._attendance = this, asyncio.create_task(self._group.attend(this))
        return self._attendance

    async def _keep_pace(self) -> None:
        this = self._round
        this.steps_here += 1
        while this.steps_everywhere < this.steps_here:
            await asyncio.sleep(_POLL_SECONDS)
