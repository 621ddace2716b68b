"""Shows a fill's progress on a terminal."""

import sys
from typing import Any

from weightcache.protocol import messages as pb
from weightcache.protocol.status import Stage


class ProgressBar:
    """Draws on standard error, and only if that is a terminal."""

    def __init__(self) -> None:
        self._bar: Any = None

    def update(self, status: pb.Status) -> None:
        filling = status.stage == Stage.FILLING and status.progress.total_bytes > 0
        if filling and self._bar is None and sys.stderr.isatty():
            from tqdm import tqdm

            self._bar = tqdm(
                desc=Stage.FILLING,
                total=status.progress.total_bytes,
                unit="B",
                unit_scale=True,
                unit_divisor=1024,
            )
        if self._bar is not None:
            self._bar.update(status.progress.done_bytes - self._bar.n)
        if not filling:
            self.close()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None
