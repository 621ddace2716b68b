"""Follows each keeper's status stream."""

import asyncio
import contextlib
from collections.abc import Callable, Mapping

import grpc

from weightcache.protocol import messages as pb
from weightcache.protocol.services import CHANNEL_OPTIONS, WATCH_STATUS
from weightcache.protocol.status import Stage
from weightcache_operator.decisions.snapshot import CacheKey
from weightcache_operator.specs.daemon import status_address

_RETRY_SECONDS = 0.5
_FIRST_ANSWER_SECONDS = 3.0
_OPTIONS = (
    *CHANNEL_OPTIONS,
    ("grpc.use_local_subchannel_pool", 1),  # or a new channel would inherit the last one's back-off
    ("grpc.keepalive_time_ms", 20_000),  # a lost node closes no connection
    ("grpc.http2.max_pings_without_data", 0),
)


class _Follower:
    def __init__(self, ip: str, on_change: Callable[[], None]) -> None:
        self.status: pb.Status | None = None
        self.heard = asyncio.Event()
        self._on_change = on_change
        self.task = asyncio.create_task(self._follow(status_address(ip)))

    async def _follow(self, address: str) -> None:
        while True:
            with contextlib.suppress(grpc.RpcError):
                async with grpc.aio.insecure_channel(address, _OPTIONS) as channel:
                    async for status in WATCH_STATUS.on(channel)(pb.StatusRequest()):
                        for often_changing in ("progress", "leases", "tallies"):  # no decision reads these
                            status.ClearField(often_changing)
                        for shard in status.shards:
                            shard.ClearField("leases")
                        self._set(status)
            # The kubelet takes a moment to report why a keeper ended, so its last words stand.
            self._set(self.status if self.status and self.status.stage == Stage.FAILED else None)
            await asyncio.sleep(_RETRY_SECONDS)

    def _set(self, status: pb.Status | None) -> None:
        self.heard.set()
        if status != self.status:
            self.status = status
            self._on_change()


class Keepers:
    def __init__(self, on_change: Callable[[CacheKey], None]) -> None:
        self._on_change = on_change
        self._followers: dict[CacheKey, dict[tuple[str, str], _Follower]] = {}

    async def statuses(self, key: CacheKey, ips: Mapping[str, str]) -> dict[str, pb.Status | None]:
        """Follow just these pods of a cache, given as IPs by UID, and return their statuses by UID."""
        followers = self._followers.pop(key, {})
        for gone in followers.keys() - ips.items():
            followers.pop(gone).task.cancel()
        for uid, ip in ips.items() - followers.keys():
            followers[uid, ip] = _Follower(ip, lambda: self._on_change(key))
        if followers:
            self._followers[key] = followers
        # Without this wait, a restarted operator would report every cache as unready for a moment.
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_FIRST_ANSWER_SECONDS):
                for follower in followers.values():
                    await follower.heard.wait()
        for follower in followers.values():
            follower.heard.set()
        return {uid: follower.status for (uid, _), follower in followers.items()}

    async def close(self) -> None:
        tasks = [follower.task for followers in self._followers.values() for follower in followers.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
