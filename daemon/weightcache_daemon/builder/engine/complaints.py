"""Passes an engine's output on, and keeps its last errors for a message of ours."""

import re
import sys
from contextlib import suppress

from weightcache.errors import DeviceError

# A traceback's last line or argparse's complaint, perhaps after the name of a rank.
_COMPLAINT = re.compile(
    r"(\(.*?\) |\[rank\d+\]: )?(ERROR .*?\] )?(?P<said>([\w.]+(Error|Exception)|(\S.*: )?error): .+)"
)
_NO_MEMORY = re.compile(
    r"out.?of.?memory|not enough memory|free memory|cannot allocate|available (KV cache )?memory",
    re.IGNORECASE,
)
_MOST_KEPT = 3  # the last are often only news of the one before
LONGEST_LINE = 1 << 16


class Complaints:
    def __init__(self) -> None:
        self._said: dict[str, None] = {}
        self._partial = b""
        self.reason: str | None = None

    def __str__(self) -> str:
        return "; ".join(self._said) or "see the keeper's log"

    def relay(self, data: bytes) -> None:
        with suppress(OSError):
            sys.stdout.buffer.write(data)
            sys.stdout.flush()
        *lines, self._partial = (self._partial[-LONGEST_LINE:] + data).split(b"\n")
        for line in lines:
            if found := _COMPLAINT.match(line[:600].decode(errors="replace")):
                self._said[found["said"].strip()] = None
                self._said = dict.fromkeys(list(self._said)[-_MOST_KEPT:])
                if _NO_MEMORY.search(found["said"]):
                    self.reason = DeviceError.OUT_OF_MEMORY
