"""How much each device may hold, and what does not fit."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from weightcache.errors import DeviceError
from weightcache.memory.devices.host import HOST_ID
from weightcache.protocol.status import format_bytes
from weightcache_daemon.keeper.builds.pool import LoadedBuilder
from weightcache_daemon.keeper.placement.promotion import reserve_bytes
from weightcache_daemon.keeper.shards import Shard


class NoRoomError(DeviceError):
    """Found before any memory was taken."""

    reason = DeviceError.OUT_OF_MEMORY


def bytes_by_device(shards: Iterable[Shard], awake: bool = False) -> Counter[str]:
    """With `awake`, as if none were parked."""
    held: Counter[str] = Counter()
    for shard in shards:
        held[HOST_ID if shard.parked_in and not awake else shard.manifest.device] += shard.size
    return held


def demand_of(loaded: Iterable[LoadedBuilder]) -> Counter[str]:
    needed: Counter[str] = Counter()
    for each in loaded:
        needed[each.device] += each.demand.needed_bytes
    return needed


class Capacities:
    def __init__(self, gpu_bytes: int | None) -> None:
        self._cap = gpu_bytes
        self._capacities: dict[str, int] = {}

    def learn(self, device: str, capacity_bytes: int) -> None:
        self._capacities[device] = capacity_bytes

    def capacity(self, device: str) -> int:
        """Before a builder has said, only the driver can refuse."""
        limits = (self._capacities.get(device), None if device == HOST_ID else self._cap)
        return min(filter(None, limits), default=1 << 62)

    def crowded(self, needed: Mapping[str, int], held: Counter[str]) -> list[str]:
        """The devices on which engines would be left less than the reserve."""
        return [
            device
            for device, size in needed.items()
            if size + held[device] > self.capacity(device) - reserve_bytes(self.capacity(device))
        ]

    def lack(self, needed: Mapping[str, int], held: Counter[str]) -> str | None:
        for device, size in needed.items():
            if size + held[device] > (capacity := self.capacity(device)):
                holds = f", of which this keeper holds {format_bytes(held[device])}" * (size <= capacity)
                return f"it needs {format_bytes(size)} on {device}, which has {format_bytes(capacity)}{holds}"
        return None

    def check(self, loaded: Sequence[LoadedBuilder], resident: Iterable[Shard]) -> None:
        """Refuse what cannot fit, before any of it takes memory."""
        held = bytes_by_device(resident)
        for device, size in demand_of(loaded).items():
            if lack := self.lack({device: size}, held):
                paths = dict.fromkeys(each.config.path for each in loaded if each.device == device)
                advice = "use a larger device, a smaller --dtype or --tensor-parallel"
                if size <= self.capacity(device):
                    advice = "stop the old engines"
                elif len(paths) > 1 and device != HOST_ID:
                    advice += ", or else --tier or --parking"
                raise NoRoomError(f"{' and '.join(paths)}{lack.removeprefix('it')}; {advice}")
