"""Frames on non-blocking sockets, in the keeper's event loop. asyncio's own streams drop descriptors."""

import asyncio
from collections.abc import Sequence
from typing import Any

from google.protobuf.message import Message

from weightcache.protocol.framing import FrameSocket, FrameT


async def send(frames: FrameSocket[Any], frame: Message, descriptors: Sequence[int]) -> None:
    if rest := frames.begin(frame, descriptors):
        await asyncio.get_running_loop().sock_sendall(frames.socket, rest)


async def receive(frames: FrameSocket[FrameT]) -> tuple[FrameT, tuple[int, ...]]:
    loop = asyncio.get_running_loop()
    while True:
        await asyncio.sleep(0)  # a talkative peer must not starve the others
        try:
            return frames.receive()
        except BlockingIOError:
            readable = asyncio.Event()
            loop.add_reader(frames.socket, readable.set)
            try:
                await readable.wait()
            finally:
                loop.remove_reader(frames.socket)
