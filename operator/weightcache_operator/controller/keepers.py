"""Follows each keeper's status stream, and holds those that have engines."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Mapping, Set
from dataclasses import replace
from typing import NamedTuple

import grpc

from weightcache.protocol import messages as pb
from weightcache.protocol.services import CHANNEL_OPTIONS, HOLD, WATCH_STATUS
from weightcache.protocol.status import ConditionType, Result, Stage, condition
from weightcache.protocol.tls import TLS_OPTIONS
from weightcache_operator.controller.authority import Authority
from weightcache_operator.decisions.snapshot import CacheKey
from weightcache_operator.decisions.views import KeeperReport
from weightcache_operator.pods.keeper import status_address

_RETRY_SECONDS = 0.5
_FIRST_ANSWER_SECONDS = 3.0
_SILENT_SECONDS = 15.0
_OPTIONS = tuple(
    {
        **dict(CHANNEL_OPTIONS),
        "grpc.max_receive_message_length": 1 << 20,  # any tenant's pod can be at the other end
        "grpc.keepalive_time_ms": 20_000,  # a lost node closes no connection
        "grpc.http2.max_pings_without_data": 0,
    }.items()
)


class Endpoint(NamedTuple):
    ip: str
    # The UID of the cache whose key the keeper has. The pod's spec decides, so no answer can turn TLS off.
    keyed_for: str | None


def updated_report(before: KeeperReport, status: pb.Status) -> KeeperReport:
    was_ready = status.ready or status.stage == Stage.STALE or before.has_recovered
    if status.stage in (Stage.FAILED, Stage.STALE):
        return KeeperReport(status, condition(status, ConditionType.READY), was_ready=was_ready)
    return KeeperReport(status, None if status.ready else before.failure, was_ready=was_ready)


class _Follower:
    def __init__(self, endpoint: Endpoint, authority: Authority, on_change: Callable[[], None]) -> None:
        self.report = KeeperReport()
        self.answered = asyncio.Event()
        self._on_change = on_change
        self._held = False
        self._channel: grpc.aio.Channel | None = None
        self._hold: grpc.aio.Call | None = None
        identity = authority.issue(endpoint.keyed_for) if endpoint.keyed_for else None
        self._credentials = grpc.ssl_channel_credentials(*identity.parts) if identity else None
        self.task = asyncio.create_task(self._follow(status_address(endpoint.ip)))

    def hold(self, wanted: bool) -> None:
        """A keeper waits for leases by itself, but an engine can use the GPU without one."""
        self._held = wanted
        if wanted and self._channel and not self._hold:
            self._hold = HOLD.on(self._channel)(pb.HoldRequest())
        elif self._hold and not (wanted and self._channel):
            self._hold.cancel()
            self._hold = None

    async def _follow(self, address: str) -> None:
        last_answer = time.monotonic()
        while True:
            with contextlib.suppress(grpc.RpcError):
                async with self._open(address) as channel:
                    try:
                        await self._listen(channel)
                    finally:
                        last_answer = time.monotonic() if self._channel else last_answer
                        self._channel = None
                        self.hold(self._held)
            self._set(
                replace(self.report, status=None, silent=time.monotonic() - last_answer > _SILENT_SECONDS)
            )
            await asyncio.sleep(_RETRY_SECONDS)

    def _open(self, address: str) -> grpc.aio.Channel:
        if self._credentials:
            return grpc.aio.secure_channel(address, self._credentials, _OPTIONS + TLS_OPTIONS)
        return grpc.aio.insecure_channel(address, _OPTIONS)

    async def _listen(self, channel: grpc.aio.Channel) -> None:
        async for status in WATCH_STATUS.on(channel)(pb.StatusRequest()):
            self._channel = channel
            self.hold(self._held)
            status.DiscardUnknownFields()  # a later keeper's, which may change often too
            restarts = [each for each in status.tallies if each.result == Result.RESTART]
            for often_changing in ("progress", "leases", "tallies"):  # no decision reads these
                status.ClearField(often_changing)
            status.tallies.extend(restarts)
            for shard in status.shards:
                shard.ClearField("leases")
            self._set(updated_report(self.report, status))

    def _set(self, report: KeeperReport) -> None:
        self.answered.set()
        if report != self.report:
            self.report = report
            self._on_change()


class Keepers:
    def __init__(self, authority: Authority, on_change: Callable[[CacheKey], None]) -> None:
        self._authority = authority
        self._on_change = on_change
        self._followers: dict[CacheKey, dict[tuple[str, Endpoint], _Follower]] = {}

    async def follow(
        self, key: CacheKey, endpoints: Mapping[str, Endpoint], held: Set[str | None]
    ) -> dict[str, KeeperReport]:
        """Follow just these pods of a cache, given by UID, and return what each has said, by UID."""
        followers = self._followers.pop(key, {})
        for gone in followers.keys() - endpoints.items():
            followers.pop(gone).task.cancel()
        for uid, endpoint in endpoints.items() - followers.keys():
            followers[uid, endpoint] = _Follower(endpoint, self._authority, lambda: self._on_change(key))
        if followers:
            self._followers[key] = followers
        for (uid, _), follower in followers.items():
            follower.hold(uid in held)
        # Without this wait, a restarted operator would report every cache as unready for a moment.
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_FIRST_ANSWER_SECONDS):
                for follower in followers.values():
                    await follower.answered.wait()
        for follower in followers.values():
            follower.answered.set()
        return {uid: follower.report for (uid, _), follower in followers.items()}

    def drop_all(self) -> list[asyncio.Task[None]]:
        tasks = [follower.task for followers in self._followers.values() for follower in followers.values()]
        self._followers.clear()
        for task in tasks:
            task.cancel()
        return tasks
