"""Reserved addresses, in host memory."""

import psutil

from weightcache.memory.devices.host import Host
from weightcache.memory.reservations import Reservation

SIZE = (8 << 20) + 5


def held():
    return sum(each.rss for each in psutil.Process().memory_maps() if "weightcache-reserved" in each.path)


def test_it_holds_little_then_nothing_and_then_zeroed_memory_of_its_whole_size():
    reservation = Reservation(Host(), SIZE)
    reservation.bytes[0] = 7
    assert reservation.bytes.count_nonzero() > 100  # as one piece repeats
    reservation.release()
    assert held() == 0
    reservation.fill()
    assert held() >= SIZE
    reservation.bytes[0] = 1
    assert reservation.bytes.count_nonzero() == 1
    reservation.release()
