import mmap
import platform
from pathlib import Path

import pytest

from tests.support.processes import run_engine

HAS_COLLAPSE = [*map(int, platform.release().split(".")[:2])] >= [6, 1] and mmap.PAGESIZE == 4096


@pytest.mark.skipif(
    not (HAS_COLLAPSE and Path("/sys/kernel/mm/transparent_hugepage").exists()), reason="needs huge pages"
)
def test_only_memory_that_is_a_process_alone_is_gathered_and_it_keeps_its_bytes():
    code = """
        import ctypes, json, mmap, os
        from weightcache.memory import huge_pages

        def mib(name):
            return int(open("/proc/self/smaps_rollup").read().partition(name + ":")[2].split()[0]) >> 10

        def written(step):
            memory = mmap.mmap(-1, 64 << 20, mmap.MAP_PRIVATE)
            memory[::step] = bytes([7]) * (len(memory) // step)
            return memory

        SET_THP_DISABLE, prctl = 41, ctypes.CDLL(None).prctl
        prctl(SET_THP_DISABLE, 1, 0, 0, 0)  # as some machines would give huge pages at once
        shared = written(4096)
        if os.fork():
            os.wait()
        else:
            own, sparse, before = written(4096), written(16384), mib("Private_Dirty")
            prctl(SET_THP_DISABLE, 0, 0, 0, 0)
            huge_pages.gather()
            grown = mib("Private_Dirty") - before
            print(json.dumps([mib("AnonHugePages"), grown, own[:] == shared[:]]))
    """
    huge, grown, is_same = run_engine(code)
    assert 60 <= huge <= 70
    assert grown <= 4
    assert is_same
