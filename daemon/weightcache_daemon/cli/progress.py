"""Shows the progress of a download or a fill on a terminal."""

import sys
from typing import Any

from weightcache.protocol import messages as pb
from weightcache.protocol.status import COUNTED_STAGES


class ProgressBar:
    """Draws on standard error, and only if that is a terminal."""

    def __init__(self) -> None:
        self._bar: Any = None

    def update(self, status: pb.Status) -> None:
        total = status.progress.total_bytes if status.stage in COUNTED_STAGES else 0
        if self._bar is not None and total not in (0, self._bar.total):
            self.close()
        if total and self._bar is None and sys.stderr.isatty():
            from tqdm import tqdm

            self._bar = tqdm(
                desc=status.stage,
                total=total,
                unit="B",
                unit_scale=True,
                unit_divisor=1024,
            )
        if self._bar is not None:
            self._bar.update(status.progress.done_bytes - self._bar.n)
        if not total:
            self.close()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None
