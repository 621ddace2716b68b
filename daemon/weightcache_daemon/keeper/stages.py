"""Which stage a keeper may enter from which."""

from weightcache.protocol.status import Stage

# Each component goes through its own share of these, so any can follow any other.
WORKING = {
    *(Stage.VERIFYING, Stage.DOWNLOADING, Stage.CHECKING, Stage.GATHERING, Stage.LOADING, Stage.FILLING),
    *(Stage.PLACING, Stage.TUNING, Stage.PROVING, Stage.WARMING, Stage.RELEASING),
}
SETTLED = {Stage.READY, Stage.STALE, Stage.RELEASED}
ENDING = {Stage.DRAINING, Stage.FAILED}

NEXT: dict[Stage, set[Stage]] = {
    **dict.fromkeys((Stage.STARTING, Stage.RELOADING, *WORKING), WORKING | SETTLED | ENDING),
    **{stage: {Stage.RELOADING} | SETTLED | ENDING for stage in SETTLED},
    Stage.DRAINING: {Stage.FAILED},
    Stage.FAILED: set(),
}
