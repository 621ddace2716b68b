"""Tasks that never outlive their caller. Python 3.10 has no TaskGroup."""

import asyncio
from collections.abc import Awaitable, Coroutine, Iterable
from typing import Any, TypeVar

from weightcache.errors import WeightCacheError

T = TypeVar("T")


async def cancel(*tasks: asyncio.Task[Any]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


async def first_of(*coroutines: Coroutine[Any, Any, object]) -> None:
    """Run until one returns or raises, then cancel the rest."""
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        next(task for task in tasks if task in done).result()
    finally:
        await cancel(*tasks)


async def all_of(coroutines: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Run until all have returned or one raises, which cancels the rest."""
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        return await asyncio.gather(*tasks)
    finally:
        await cancel(*tasks)


async def within(work: Awaitable[T], seconds: float | None) -> T:
    """As `asyncio.wait_for`, which before Python 3.12 loses a cancellation that comes as the work ends."""
    task = asyncio.ensure_future(work)
    try:
        done, _ = await asyncio.wait([task], timeout=seconds)
    finally:
        await cancel(task)
    if not done:
        raise asyncio.TimeoutError
    return task.result()


async def in_time(work: Awaitable[T], seconds: float, what: str, reason: str) -> T:
    try:
        return await within(work, seconds)
    except asyncio.TimeoutError:
        message = f"{what} did not finish in {seconds:g} s; raise the warm-up's timeout"
        raise WeightCacheError(message, reason=reason) from None
