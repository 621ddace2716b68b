"""Where components of known sizes would go on a GPU of a given size. No I/O."""

from collections.abc import Sequence
from dataclasses import dataclass

from weightcache.protocol.status import Tier
from weightcache_daemon.cli.forecast.sizes import Size
from weightcache_daemon.keeper.placement.promotion import Candidate, GpuBudget, promote, reserve_bytes
from weightcache_daemon.settings import Settings

# Every component has a rank on it, so no other GPU is fuller.
_FIRST = "first"


@dataclass(frozen=True)
class SizedComponent:
    settings: Settings
    size: Size

    @property
    def name(self) -> str:
        return self.settings.component

    @property
    def total_bytes(self) -> int:
        return self.size.rank_bytes * self.settings.ranks


@dataclass(frozen=True)
class Forecast:
    """Sizes on a GPU are those of the fullest. Sizes on the host are of all ranks together."""

    components: tuple[SizedComponent, ...]
    capacity_bytes: int
    # Of the activations. None where it is not known.
    peak_bytes: int | None
    promoted: tuple[str, ...] = ()

    def placement(self, component: SizedComponent) -> str:
        return Tier.GPU if component.name in self.promoted or _is_pinned(component) else Tier.HOST

    @property
    def on_gpu(self) -> list[SizedComponent]:
        return [each for each in self.components if self.placement(each) == Tier.GPU]

    @property
    def weights_bytes(self) -> int:
        return sum(each.size.rank_bytes for each in self.on_gpu)

    @property
    def used_bytes(self) -> int:
        return self.weights_bytes + (self.peak_bytes or 0)

    @property
    def reserve_bytes(self) -> int:
        return reserve_bytes(self.capacity_bytes)

    @property
    def left_bytes(self) -> int:
        """Beyond the reserve. It can be negative, as the reserve holds back only `Auto` components."""
        return self.capacity_bytes - self.reserve_bytes - self.used_bytes

    @property
    def fits(self) -> bool:
        return self.used_bytes <= self.capacity_bytes

    @property
    def host_bytes(self) -> int:
        return sum(each.total_bytes for each in self.components if self.placement(each) == Tier.HOST)

    @property
    def starting_host_bytes(self) -> int:
        """`Auto` components are on the host until they have been measured."""
        return sum(each.total_bytes for each in self.components if not _is_pinned(each))

    @property
    def parked_host_bytes(self) -> int:
        return sum(each.total_bytes for each in self.components)


def forecast(components: Sequence[SizedComponent], capacity_bytes: int, peak_bytes: int | None) -> Forecast:
    """Headers do not say how often a component runs, so each is taken to save one copy of itself."""
    start = Forecast(tuple(components), capacity_bytes, peak_bytes)
    candidates = [
        Candidate(each.name, {_FIRST: each.size.rank_bytes}, each.total_bytes)
        for each in components
        if each.settings.tier == Tier.AUTO and not any(other.size.quantized for other in components)
    ]
    promoted = promote(candidates, {_FIRST: GpuBudget(capacity_bytes, start.used_bytes)})
    return Forecast(start.components, capacity_bytes, peak_bytes, promoted)


def _is_pinned(component: SizedComponent) -> bool:
    return component.settings.tier == Tier.GPU
