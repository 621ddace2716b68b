"""Receives frames in the keeper's event loop."""

import asyncio

from weightcache.protocol.framing import FrameSocket, FrameT


async def receive(frames: FrameSocket[FrameT]) -> tuple[FrameT, tuple[int, ...]]:
    """For a non-blocking socket. asyncio's own streams would drop the descriptors."""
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
