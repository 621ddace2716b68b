"""Short-lived processes for whatever loads the GPU's driver or the hub's client. Both ends are here."""

import asyncio
import json
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from weightcache.errors import WeightCacheError
from weightcache.protocol import messages as pb
from weightcache.protocol.status import as_failure
from weightcache_daemon.errors import BuilderError
from weightcache_daemon.launch import module_command
from weightcache_daemon.settings import Settings, Span, from_json, to_json

_MODULE = "weightcache_daemon.native.worker"


async def plan(settings: Settings, span: Span, enter: Callable[[str], None]) -> pb.Launch:
    found = await _ask(["plan", to_json(settings), json.dumps(asdict(span))], enter)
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


def _main(action: str, *arguments: str) -> None:
    from weightcache_daemon.native.plan import plan as make_plan
    from weightcache_daemon.supervisor.processes import die_with_parent
    from weightcache_daemon.warmup import meter

    die_with_parent(os.getppid())
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # a library may print

    def say(**fields: object) -> None:
        print(json.dumps(fields), file=answers, flush=True)

    try:
        if action == "free":
            say(found=meter.free_bytes(arguments))
        elif action == "gpus":
            from weightcache.devices import gpu

            say(found=gpu.visible_gpus())
        else:
            settings, span = from_json(Settings, arguments[0]), Span(**json.loads(arguments[1]))
            say(found=make_plan(settings, span, lambda stage: say(stage=stage)).SerializeToString().hex())
    except WeightCacheError as error:
        say(reason=error.reason, message=as_failure(error).message)


if __name__ == "__main__":
    _main(*sys.argv[1:])
