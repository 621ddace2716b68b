"""Warns a script that sets a variable which the preloaded modules have already read."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

log = logging.getLogger(__name__)

# Thread pools read theirs in C as they load, where no read can be seen.
_READ_IN_C = ("OMP_", "GOMP_", "KMP_", "MKL_", "OPENBLAS_")
_PLUMBING = ("os", "collections.abc")


@contextmanager
def noting_reads() -> Iterator[None]:
    """Around the preloading. The engines that are forked later inherit the watch."""
    plain: Any = type(os.environ)
    read: set[str] = set()

    class Noting(plain):  # type: ignore[misc]
        def __getitem__(self, name: str) -> Any:
            read.add(name)
            return super().__getitem__(name)

    class Watching(plain):  # type: ignore[misc]
        def __setitem__(self, name: str, value: str) -> None:
            is_late = name in read or (name.startswith(_READ_IN_C) and "torch" in preloaded)
            if is_late and self.get(name) != value and _caller() not in preloaded:
                log.warning(
                    "The engine sets %r after the preloaded modules have read it, which may change nothing; "
                    "set it before `weightcache run`, or give --preload=''",
                    name,
                )
            super().__setitem__(name, value)

    os.environ.__class__ = Noting
    try:
        yield
    finally:
        preloaded = {name.partition(".")[0] for name in sys.modules} - {"__main__"}
        os.environ.__class__ = Watching


def _caller() -> str:
    """The package whose code uses the variable."""
    frame: Any = sys._getframe(2)
    while frame.f_back and frame.f_globals.get("__name__") in _PLUMBING:
        frame = frame.f_back
    return str(frame.f_globals.get("__name__")).partition(".")[0]
