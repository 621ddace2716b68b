"""The words that status is reported in."""

import re
import signal
from collections.abc import Iterable, Sequence
from enum import Enum

from weightcache.errors import WeightCacheError
from weightcache.protocol import messages as pb


class Stage(str, Enum):
    """On the wire these are plain strings, so that an older reader passes a newer keeper's through."""

    __str__ = str.__str__  # as StrEnum has it, which Python 3.10 lacks

    STARTING = "Starting"
    RELOADING = "Reloading"
    DOWNLOADING = "Downloading"
    CHECKING = "Checking"
    VERIFYING = "Verifying"
    GATHERING = "Gathering"
    LOADING = "Loading"
    FILLING = "Filling"
    PLACING = "Placing"
    TUNING = "Tuning"
    PROVING = "Proving"
    WARMING = "Warming"
    RELEASING = "Releasing"
    READY = "Ready"
    # Told only to an engine that waits. The keeper stays ready.
    WAKING = "Waking"
    STALE = "Stale"
    RELEASED = "Released"
    DRAINING = "Draining"
    FAILED = "Failed"


# Status has the progress of these.
COUNTED_STAGES = (Stage.DOWNLOADING, Stage.FILLING)
# In place of a message that the condition Ready has too.
SEE_READY = "see the condition Ready"


class ConditionType:
    SCHEDULED = "Scheduled"
    WEIGHTS_LOADED = "WeightsLoaded"
    AUTOTUNED = "Autotuned"
    WORKSPACE_RELEASED = "WorkspaceReleased"
    READY = "Ready"
    UP_TO_DATE = "UpToDate"
    DEGRADED = "Degraded"


class Tuned:
    """Why `Autotuned` is true: where the tables came from."""

    HERE = "Tuned"
    CACHED = "Cached"
    SEEDED = "Seeded"


class Untuned:
    """Why `Autotuned` is false."""

    OFF = "Disabled"
    NO_GPU = "NoGPU"
    HOST_TIER = "HostTier"
    NO_FLASHINFER = "NoFlashInfer"
    NOTHING_TO_TUNE = "NothingToTune"
    FAILED = "TuningFailed"
    TIMED_OUT = "TuningTimedOut"

    FAILURES = (FAILED, TIMED_OUT)
    ALL = (OFF, NO_GPU, HOST_TIER, NO_FLASHINFER, NOTHING_TO_TUNE, *FAILURES)


class Tier:
    """Where a component lives."""

    GPU = "GPU"
    HOST = "Host"
    AUTO = "Auto"

    ALL = (GPU, HOST, AUTO)


class Placed:
    """Why the components whose tier is Auto are where they are."""

    PROMOTED = "Promoted"
    NO_ROOM = "NoRoom"
    BLOCKED = "ProbeOutOfMemory"
    ROLLED_BACK = "RolledBack"
    SKIPPED = "Skipped"


class Result:
    """What an engine got."""

    HIT = "hit"
    MISS = "miss"
    FALLBACK = "fallback"
    RESTART = "restart"

    ALL = (HIT, MISS, FALLBACK, RESTART)


class Cause:
    """Why `weightcache run` has replaced vLLM's core, or the whole server."""

    KILLED = "CoreKilled"
    CRASHED = "CoreCrashed"
    FAILED = "CoreFailed"
    EXITED = "CoreExited"
    HUNG = "CoreHung"
    SERVER = "ServerEnded"

    @classmethod
    def of(cls, exit_code: int) -> str:
        if exit_code in (0, -signal.SIGTERM):
            return cls.EXITED
        return cls.KILLED if exit_code == -signal.SIGKILL else cls.CRASHED if exit_code < 0 else cls.FAILED


_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")
_MAX_MESSAGE = 8000  # characters, so that it fits in a lease frame
_FAILURE_LINE = re.compile(r"weightcache: (?P<reason>[A-Z]\w+): (?P<message>.+)")


def condition(status: pb.Status, kind: str) -> pb.Condition:
    unreported = pb.Condition(type=kind, reason="NotReported", message="the keeper does not report this")
    return next((found for found in status.conditions if found.type == kind), unreported)


def tuned(reason: str, message: str) -> pb.Condition:
    return pb.Condition(type=ConditionType.AUTOTUNED, status=True, reason=reason, message=message)


def untuned(reason: str, message: str) -> pb.Condition:
    return pb.Condition(type=ConditionType.AUTOTUNED, reason=reason, message=message)


def served_bytes(status: pb.Status) -> int:
    """Without retired shards, which only their old engines still use."""
    return sum(shard.resident_bytes for shard in status.shards if not shard.retired)


def describe_tallies(tallies: Iterable[pb.Tally]) -> str:
    return ", ".join(
        f"{each.count} {each.result}{f' ({each.reason})' if each.reason else ''}" for each in tallies
    )


def restarts_in(status: pb.Status) -> dict[str, int]:
    """By cause."""
    return {each.reason: each.count for each in status.tallies if each.result == Result.RESTART}


def shard_name(key: pb.ShardKey) -> str:
    return f"{key.component} rank {key.rank}"


def stage_seconds(status: pb.Status) -> dict[str, float]:
    """Of the stages that have ended, in order. One can come round again for another component."""
    seconds: dict[str, float] = {}
    for each in status.stage_times:
        seconds[each.stage] = seconds.get(each.stage, 0.0) + each.seconds
    return seconds


def printable(text: str) -> str:
    """On one line, with nothing that a terminal would obey. A file's name need not even be UTF-8."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def as_failure(error: WeightCacheError) -> pb.Failure:
    return pb.Failure(reason=error.reason, message=printable(str(error))[:_MAX_MESSAGE])


def failure_line(failure: pb.Failure) -> str:
    """A failed keeper's last words, which reach the operator as its container's termination message."""
    return f"weightcache: {failure.reason}: {' '.join(failure.message.split())}"


def parse_failure_line(line: str) -> pb.Failure | None:
    match = _FAILURE_LINE.fullmatch(line.strip())
    return pb.Failure(reason=match["reason"], message=match["message"]) if match else None


def format_bytes(count: int) -> str:
    for power, unit in ((40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")):
        if count >= 1 << power:
            return f"{count / (1 << power):.1f}{unit}"
    return f"{count}B"


def describe_moves(moves: Sequence[pb.Move]) -> str:
    """Of ranks that moved side by side."""
    slowest = max(moves, key=lambda each: each.copy_seconds)
    return (
        f"{format_bytes(sum(each.bytes for each in moves))} in {slowest.copy_seconds:.2f} s, "
        f"and {slowest.start_seconds:.2f} s to start and end a builder"
    )
