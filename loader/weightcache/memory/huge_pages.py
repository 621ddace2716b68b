"""Makes a process quick to die, as Linux frees its memory page by page.

It needs Linux 6.1 and pages of 4 KiB. It takes only regions that are over three quarters this process's own,
so those grow by less than a third.
"""

import mmap
import os
import threading
from contextlib import suppress
from pathlib import Path

from weightcache.memory.libc import libc

_MADV_COLLAPSE = 25  # of Linux 6.1
_ENTRY_BYTES = 8
_PAGES = mmap.PAGESIZE // _ENTRY_BYTES
_HUGE = _PAGES * mmap.PAGESIZE


def gather() -> None:
    """Into huge pages, where nearly all the small ones are this process's alone, so that it hardly grows."""
    with suppress(OSError), open("/proc/self/pagemap", "rb", buffering=0) as pagemap:
        for line in Path("/proc/self/maps").read_bytes().splitlines():
            span, mode, _, _, inode, *_ = line.split()
            if (mode, inode) == (b"rw-p", b"0"):
                start, end = (int(each, 16) for each in span.split(b"-"))
                for address in range(start + -start % _HUGE, end - _HUGE + 1, _HUGE):
                    entries = os.pread(pagemap.fileno(), mmap.PAGESIZE, address // _PAGES)
                    # The lowest bit of an entry's last byte says that no other process maps the page.
                    if sum(each & 1 for each in entries[_ENTRY_BYTES - 1 :: _ENTRY_BYTES]) > 0.75 * _PAGES:
                        libc.madvise(address, _HUGE, _MADV_COLLAPSE)


def gather_meanwhile() -> None:
    if _HUGE == 2 << 20:  # larger pages are few enough, and their huge ones take 32 MiB or more
        threading.Thread(target=gather, name="weightcache-pages", daemon=True).start()
