"""What a user may say about where the weights live."""

from typing import Literal

from pydantic import Field

from weightcache_operator.api.records import Record, rules

TierName = Literal["GPU", "Host", "Auto"]
_MOST_SIZE = 1 << 40
# The quantities that `serve --gpu-memory` reads too.
_AMOUNT_FORMS = r"^([0-9]{1,15}|[0-9]{1,6}([.][0-9]{1,3})?[MGT]i?)$"
_IS_AMOUNT = (
    f"type(self) == int ? self > 0 && self < {10**15}"
    f" : self.matches('{_AMOUNT_FORMS}') && self.matches('[1-9]')"
)


class Residency(Record):
    workload: int | None = Field(default=None, ge=1, le=_MOST_SIZE)
    """The largest size that engines run, in the unit of `warmup.function`, such as tokens or pixels. Without
    it, `Auto` components stay on the host."""
    probe_size: int | None = Field(default=None, ge=1, le=_MOST_SIZE)
    """The size to measure with. By default the workload."""
    promotion: bool = True
    """`false` measures nothing, and leaves `Auto` components on the host."""
    gpu_memory: int | str | None = Field(
        default=None, json_schema_extra=rules((_IS_AMOUNT, "must be bytes above 0, such as 20Gi or 1500M"))
    )
    """The most that the weights and an engine may take on each GPU, such as `20Gi`. By default all of it. The
    warm-up is held to this, and engines are not. `Auto` leaves 4 GiB of it free, but at least 10% and at most
    20%."""
    parking: bool = False
    """Whether the least recently used component with no lease moves to host memory when another needs room. A
    keeper that restarts loads parked components again."""
    idle_seconds: int | None = Field(default=None, ge=1, le=(1 << 31) - 1)
    """Also park a component that has had no lease for so long. It implies `parking`."""

    @property
    def parks(self) -> bool:
        return self.parking or self.idle_seconds is not None
