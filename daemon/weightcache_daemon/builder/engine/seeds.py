"""What the engine has compiled and tuned, as parts of an archive that other keepers fetch like tables."""

import os
import tarfile
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path

from weightcache.errors import UnavailableError, summary
from weightcache.files import write_whole
from weightcache.protocol.tls import Identity
from weightcache.tuning import seeding
from weightcache.tuning.caches import key_of, software_key
from weightcache_daemon.settings import WarmUp

_MOST_PARTS = 64
_OF_THIS_NODE = "gpu_p2p_access_cache"  # which GPUs reach each other


class Seeds:
    def __init__(
        self, settings: WarmUp, environment: Mapping[str, str], facts: object, note: Callable[[str], None]
    ) -> None:
        """A peer must have the same `environment`, and `facts` about the model."""
        self._settings = settings
        self._environment = environment
        self._note = note
        self._names = [key_of([facts, part]) for part in range(_MOST_PARTS)]
        self._folder = settings.folder.compiled / software_key()

    def fetch(self) -> bool:
        """Files that are here already stay as they are."""
        for peer in () if self._path(self._names[0]).exists() else self._settings.seed_from:
            try:
                self._fetch(peer)
            except (UnavailableError, OSError, EOFError, tarfile.TarError) as error:
                self._note(f"Not seeding from {peer}: {summary(error)}")
            else:
                self._note(f"Seeded the compile and tuning caches from {peer}")
                return True
        return False

    def save(self) -> list[str]:
        """The names of the parts. The last is short, if need be empty."""
        if not Identity.own():
            return []
        with tempfile.TemporaryFile(dir=self._settings.folder.tables) as archive:
            with tarfile.open(fileobj=archive, mode="w:gz", compresslevel=1) as tar:
                tar.add(self._folder, ".", filter=lambda each: None if _OF_THIS_NODE in each.name else each)
            if (count := archive.tell() // seeding.MAX_TABLE_BYTES + 1) > _MOST_PARTS:
                self._note(f"Not offering {self._folder} to other keepers, as it is too large")
                return []
            archive.seek(0)
            for name in self._names[:count]:
                self._path(name).parent.mkdir(exist_ok=True)
                write_whole(self._path(name), archive.read(seeding.MAX_TABLE_BYTES), 0o644)
        return self._names[:count]

    def _fetch(self, peer: str) -> None:
        with tempfile.TemporaryFile(dir=self._settings.folder.tables) as archive:
            for name in self._names:
                part = seeding.fetch(peer, self._environment, name)
                if archive.write(part) < seeding.MAX_TABLE_BYTES:
                    break
            archive.seek(0)
            with tarfile.open(fileobj=archive) as tar:
                unpack_new_files(tar, self._folder)

    def _path(self, name: str) -> Path:
        return self._settings.folder.table(self._environment, name)


def unpack_new_files(tar: tarfile.TarFile, folder: Path) -> None:
    """With their times, by which compilers know them. tarfile's own safe filter needs Python 3.11.4."""
    for member in tar:
        path = folder / member.name
        if not path.resolve().is_relative_to(folder.resolve()):
            raise tarfile.TarError(f"{member.name!r} is outside the caches")
        if member.isfile() and not path.exists() and (content := tar.extractfile(member)):
            path.parent.mkdir(parents=True, exist_ok=True)
            write_whole(path, content.read(), member.mode & 0o755 | 0o600)
            os.utime(path, (member.mtime, member.mtime))
