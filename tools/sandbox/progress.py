"""Says what a long step is doing, and that it is still at it."""

import itertools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from tools.sandbox.cluster import CommandError

_SECONDS = 10


@contextmanager
def step(title: str, detail: Callable[[], str] = str) -> Iterator[None]:
    print(f"\n==> {title}", flush=True)
    done = threading.Event()

    def tick() -> None:
        for seconds in itertools.count(_SECONDS, _SECONDS):
            if done.wait(_SECONDS):
                return
            with suppress(CommandError):
                print(f"    {seconds:>3} s  {detail()}".rstrip(), flush=True)

    threading.Thread(target=tick, daemon=True).start()
    try:
        yield
    finally:
        done.set()
