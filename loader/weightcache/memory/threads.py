"""Spreads reading and digesting over threads."""

import contextlib
import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager
from typing import Protocol, TypeVar

MAX_THREADS = 16  # more lose their gain to contention for the GIL
_REPORT_SECONDS = 0.1


class Sized(Protocol):
    @property
    def size(self) -> int: ...


ItemT = TypeVar("ItemT", bound=Sized)
ToolT = TypeVar("ToolT")
ResultT = TypeVar("ResultT")


def spread(
    items: Sequence[ItemT],
    open_tool: Callable[[], AbstractContextManager[ToolT]],
    work: Callable[[ToolT, ItemT], ResultT],
    on_progress: Callable[[int], None] = lambda done: None,
    threads: int | None = None,
) -> list[ResultT]:
    """Each thread opens one tool. `on_progress` gets the bytes done, on the calling thread.

    By default there is a thread for each core.
    """
    queue = deque(enumerate(items))
    results: dict[int, ResultT] = {}
    done = [0] * min(MAX_THREADS, threads or len(os.sched_getaffinity(0)), len(items))

    def take_all() -> Iterator[tuple[int, ItemT]]:
        with contextlib.suppress(IndexError):
            while True:
                yield queue.popleft()

    def drain(thread: int) -> None:
        with open_tool() as tool:
            for index, item in take_all():
                results[index] = work(tool, item)
                done[thread] += item.size

    with ThreadPoolExecutor(MAX_THREADS) as pool:
        running = {pool.submit(drain, thread) for thread in range(len(done))}
        try:
            while running:
                finished, running = wait(running, _REPORT_SECONDS, FIRST_EXCEPTION)
                for future in finished:
                    future.result()
                on_progress(sum(done))
        finally:
            queue.clear()  # after a failure, stops the other threads
    return [results[index] for index in range(len(items))]
