"""Starts a short-lived worker for whatever loads the GPU's driver or the hub's client."""

import asyncio
import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from weightcache.errors import WeightCacheError
from weightcache.protocol import messages as pb
from weightcache_daemon.errors import BuilderError
from weightcache_daemon.interpreter import module_command
from weightcache_daemon.settings import Settings, Span, to_json

_MODULE = "weightcache_daemon.native.worker"


async def plan(settings: Settings, span: Span, enter: Callable[[str], None]) -> pb.Launch:
    found = await _ask(["plan", to_json(settings), to_json(span)], enter)
    return pb.Launch.FromString(bytes.fromhex(found))


async def free_bytes(gpus: Sequence[str]) -> dict[str, int]:
    """Empty where NVML cannot tell."""
    return dict(await _ask(["free", *gpus], lambda _: None))


async def visible_gpus() -> list[str]:
    return list(await _ask(["gpus"], lambda _: None))


async def _ask(arguments: list[str], enter: Callable[[str], None]) -> Any:
    pipe = asyncio.subprocess.PIPE
    command = module_command(_MODULE, *arguments)
    process = await asyncio.create_subprocess_exec(*command, stdout=pipe, limit=1 << 26)
    assert process.stdout
    try:
        async for line in process.stdout:
            match json.loads(line):
                case {"stage": stage}:
                    enter(stage)
                case {"reason": reason, "message": message}:
                    raise WeightCacheError(message, reason=reason)
                case {"found": found}:
                    return found
        raise BuilderError(f"a worker ended with status {await process.wait()}; see the keeper's log")
    finally:
        with suppress(ProcessLookupError):
            process.kill()
        await process.wait()
