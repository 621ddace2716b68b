import gc
import weakref

from vllm.utils.gc_utils import freeze_gc_for_cudagraph_capture

from weightcache.engines.vllm import garbage


class Buffer:
    pass


def test_a_capture_leaves_the_imports_frozen_and_its_own_garbage_is_still_freed():
    def profile():
        buffer = Buffer()
        buffer.cycle, watch = buffer, weakref.ref(buffer)
        with freeze_gc_for_cudagraph_capture():
            del buffer
        return watch(), gc.get_freeze_count()

    gc.freeze()
    try:
        left, frozen = garbage._without_thawing(profile)()
        assert left is None
        assert frozen > 0
        assert profile() == (None, 0)
    finally:
        gc.unfreeze()
