"""The keepers of a model that spans nodes load it in rounds, and end each round together."""

from __future__ import annotations

import asyncio
import logging
import secrets
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

import grpc

from weightcache.errors import SettingsError, WeightCacheError
from weightcache.protocol import messages as pb
from weightcache.protocol.services import CHANNEL_OPTIONS, MEET
from weightcache.protocol.tls import TLS_OPTIONS, Identity
from weightcache_daemon.settings import NodePlace

log = logging.getLogger(__name__)

NODES_DIFFER = "NodesDiffer"
_PACE_SECONDS = 0.25
_SILENT_SECONDS = 20.0
_RECONNECT = (("grpc.initial_reconnect_backoff_ms", 200), ("grpc.max_reconnect_backoff_ms", 1000))


class RoundEndedError(WeightCacheError):
    """By another node's doing."""


@dataclass
class Round:
    """As one node sees it."""

    # Empty where it has nothing to load.
    key: str
    started: asyncio.Event = field(default_factory=asyncio.Event)
    loaded_here: bool = False
    loaded_everywhere: asyncio.Event = field(default_factory=asyncio.Event)
    steps_here: int = 0
    steps_everywhere: int = 0


class LeaderNode:
    """The keeper with rank 0, which the others call."""

    def __init__(self, nodes: int) -> None:
        self._nodes = nodes
        self._round: Round | None = None
        self._name = ""
        # What each other node last said, and when.
        self._last_requests: dict[int, tuple[pb.MeetRequest, float]] = {}
        self._ending: RoundEndedError | None = None

    async def attend(self, this: Round) -> None:
        """Raises when the round ends."""
        self._round, self._name, self._last_requests, self._ending = this, "", {}, None
        try:
            while not self._ending:
                self._advance(this)
                await asyncio.sleep(_PACE_SECONDS / 5)
            raise self._ending
        finally:
            self._round = None

    async def meet(self, request: pb.MeetRequest, context: Any) -> pb.MeetReply:
        this, rank = self._round, request.node_rank
        if not 0 < rank < self._nodes:
            return pb.MeetReply(refusal=f"the leader has --nodes {self._nodes}, so there is no rank {rank}")
        if this is None or request.round not in ("", self._name):
            return pb.MeetReply()
        if self._name and self._last_requests[rank][0].attempt != request.attempt:
            self._ending = RoundEndedError(f"node {rank} has started over")
            return pb.MeetReply()
        if request.key and this.key and request.key != this.key:
            self._ending = RoundEndedError(f"node {rank} differs, and may be right", reason=NODES_DIFFER)
            return pb.MeetReply(refusal="the leader has other weights, arguments or engine version")
        self._last_requests[rank] = request, time.monotonic()
        return pb.MeetReply(
            round=self._name, loaded=this.loaded_everywhere.is_set(), steps=this.steps_everywhere
        )

    def _advance(self, this: Round) -> None:
        for rank, (_, when) in list(self._last_requests.items()):
            if time.monotonic() - when > _SILENT_SECONDS:
                if self._name:
                    self._ending = RoundEndedError(f"node {rank} has fallen silent")
                    return
                del self._last_requests[rank]
        if not self._name and len(self._last_requests) == self._nodes - 1:
            self._name = secrets.token_hex(8)
            this.started.set()
        if self._name:
            this.steps_everywhere = min(
                [this.steps_here, *(said.steps for said, _ in self._last_requests.values())]
            )
        if self._name and this.loaded_here and all(said.loaded for said, _ in self._last_requests.values()):
            this.loaded_everywhere.set()


class FollowerNode:
    def __init__(self, place: NodePlace) -> None:
        self._place = place

    async def attend(self, this: Round) -> None:
        """Raises when the round ends."""
        request = pb.MeetRequest(node_rank=self._place.rank, attempt=secrets.token_hex(8), key=this.key)
        async with self._calls() as call:
            last_answer = last_told = time.monotonic()
            while True:
                request.loaded, request.steps = this.loaded_here, this.steps_here
                try:
                    reply = await call(request, timeout=_SILENT_SECONDS / 4)
                except grpc.RpcError as error:
                    if request.round and time.monotonic() - last_answer > _SILENT_SECONDS:
                        raise RoundEndedError("the leader has fallen silent") from None
                    if time.monotonic() - max(last_answer, last_told) > _SILENT_SECONDS:
                        last_told = time.monotonic()  # a wrong key would otherwise be a silent wait
                        log.info("Cannot reach the leader: %s", error.details())
                else:
                    last_answer = time.monotonic()
                    self._follow(this, request, reply)
                await asyncio.sleep(_PACE_SECONDS)

    def _follow(self, this: Round, request: pb.MeetRequest, reply: pb.MeetReply) -> None:
        if request.round not in ("", reply.round):
            raise RoundEndedError("the leader has ended the round")
        if reply.refusal:
            raise SettingsError(f"cannot join {self._place.leader}: {reply.refusal}", reason=NODES_DIFFER)
        request.round, this.steps_everywhere = reply.round, reply.steps
        if reply.round:
            this.started.set()
        if reply.loaded:
            this.loaded_everywhere.set()

    @asynccontextmanager
    async def _calls(self) -> AsyncIterator[Any]:
        credentials = grpc.ssl_channel_credentials(*Identity.needed_for("--nodes").parts)
        options = (*CHANNEL_OPTIONS, *TLS_OPTIONS, *_RECONNECT)
        async with grpc.aio.secure_channel(self._place.leader, credentials, options) as channel:
            yield MEET.on(channel)
