"""What differs between the engines' daemons."""

import os
import re
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path

from weightcache.caches import CacheDir, software_key
from weightcache.protocol import messages as pb
from weightcache.protocol.command_lines.dialects import DIALECTS, MODEL
from weightcache.protocol.command_lines.options import Options

RENDEZVOUS_PORT = 7483


@dataclass(frozen=True)
class Start:
    """One run of a daemon."""

    # Rank 0's, for a model that spans nodes.
    leader_host: str
    seconds: float


def release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version.partition("+")[0])[:3]))


class Engine(ABC):
    """`folder` is for the sockets, as this process sees it."""

    # The oldest release whose daemon we drive, and the first with the descriptor transport.
    OLDEST: tuple[int, ...]
    DESCRIPTORS: tuple[int, ...]
    # The starts of the flags that the keeper chooses.
    OWN_FLAGS: tuple[str, ...]
    TOKENIZER_FLAG: str
    LONGEST_SOCKET_NAME: int
    UNTUNED: pb.Condition
    CLEAN_UP: pb.Condition

    def __init__(self, launch: pb.Launch, folder: Path) -> None:
        self.launch = launch
        self.folder = folder
        self.options = Options.parse(DIALECTS[launch.engine], launch.arguments)

    @property
    def is_from_hub(self) -> bool:
        return bool(self.launch.source.revisions)

    @property
    def model(self) -> str:
        """The engine knows a hub model by its name and revision, so a client needs no weight files."""
        source = self.launch.source
        return source.names[-1] if self.is_from_hub else os.fsdecode(source.path)

    @property
    def revision(self) -> list[str]:
        return [f"--revision={self.launch.source.revisions[-1]}"] if self.is_from_hub else []

    @property
    def model_flags(self) -> list[str]:
        return [f"{MODEL}={self.model}", *self.revision]

    def has_sockets(self) -> bool:
        return sum(path.is_socket() for path in self.folder.glob("*.sock")) >= len(self.launch.gpus)

    def environment(self, caches: CacheDir | None) -> dict[str, str]:
        """For the daemon and its clients alike. A cache folder that the user has chosen stays."""
        ours = self.caches(caches.compiled / software_key()) if caches else {}
        return {name: os.environ.get(name) or str(path) for name, path in ours.items()}

    @abstractmethod
    def caches(self, compiled: Path) -> dict[str, Path]:
        """By variable, beyond those that every keeper sets."""

    @abstractmethod
    def daemon_command(self, start: Start) -> list[str]: ...

    @abstractmethod
    def client_flags(self, fallback: bool) -> list[str]: ...

    @abstractmethod
    def serves(self) -> bool:
        """Whether every rank does."""
