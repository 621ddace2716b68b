import pytest
import torch

from weightcache.memory import devices
from weightcache.memory.reservations import Reservation

pytestmark = pytest.mark.gpu


def test_a_graph_that_was_captured_on_a_repeated_piece_later_writes_to_whole_memory():
    reserved = Reservation(devices.find(devices.current_id()), 1 << 30)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        reserved.bytes[:1].add_(1)
    graph.replay()
    assert reserved.bytes[:: 1 << 20].count_nonzero() == 128
    reserved.release()
    reserved.fill()
    graph.replay()
    assert reserved.bytes[:: 1 << 20].sum() == 1
    reserved.release()
