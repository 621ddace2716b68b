"""What a check comes to."""

import os
from dataclasses import dataclass
from enum import Enum


class Check(str, Enum):
    SOCKET = "socket"
    USER = "user"
    VERSION = "version"
    KEEPER = "keeper"
    MISSES = "misses"
    GPU = "gpu"
    NAMESPACES = "namespaces"
    MEMORY = "memory"
    MAPPING = "mapping"
    TORCH = "torch"


class Grade(str, Enum):
    OK = "ok"
    SKIPPED = "skipped"
    WARNING = "warning"
    FAILED = "failed"


@dataclass(frozen=True)
class Finding:
    check: Check
    verdict: Grade
    detail: str
    remedy: str = ""

    @property
    def is_failure(self) -> bool:
        return self.verdict is Grade.FAILED


class FaultError(Exception):
    """A failure after which no later check can tell anything."""

    def __init__(self, check: Check, detail: str, remedy: str) -> None:
        self.finding = Finding(check, Grade.FAILED, detail, remedy)


def here(*, machine: str, pod: str) -> str:
    """The remedy for where this runs. The kubelet sets that variable in every container."""
    return pod if "KUBERNETES_SERVICE_HOST" in os.environ else machine


def keeper_command(words: str) -> str:
    """Pods have no `weightcache` on their PATH, and most commands are for the keeper's user."""
    return here(
        machine=f"`weightcache {words}`",
        pod=f"`python3 -m weightcache_daemon {words}` in the keeper's container",
    )
