"""Finds a tuning table that works, in the cache folder or at a peer, and saves new ones."""

import tempfile
from collections.abc import Callable
from pathlib import Path

from weightcache.errors import summary
from weightcache.files import write_if_changed
from weightcache.protocol.status import Tuned
from weightcache.tuning import flashinfer, seeding
from weightcache.tuning.caches import entries_in
from weightcache_daemon.settings import WarmUp

# Raises unless the table in this file, which FlashInfer has just loaded, will do.
Check = Callable[[Path], None]


class Tables:
    def __init__(self, settings: WarmUp, note: Callable[[str], None]) -> None:
        self.environment = flashinfer.environment()
        self._settings = settings
        self._note = note

    def reuse(self, name: str, check: Check) -> str | None:
        """Leave FlashInfer with a table for which `check` does not raise, or else with none."""
        path = self._path(name)
        if path.exists():
            try:
                _try(path, check)
                return Tuned.CACHED
            except Exception as error:  # FlashInfer raises all kinds
                self._note(f"Not using {path}: {summary(error)}")
        for peer in self._settings.seed_from:
            try:
                content = seeding.fetch(peer, self.environment, name)
                with tempfile.NamedTemporaryFile() as trial:  # engines see it only once it is known to work
                    Path(trial.name).write_bytes(content)
                    _try(Path(trial.name), check)
            except Exception as error:
                self._note(f"Not seeding from {peer}: {summary(error)}")
            else:
                write_if_changed(path, content)
                self._note(f"Seeded a tuning table from {peer}")
                return Tuned.SEEDED
        flashinfer.forget_tables()
        return None

    def load(self, name: str) -> None:
        flashinfer.load_table(self._path(name))

    def save(self, name: str, check: Check) -> None:
        """All that FlashInfer now knows, if `check` passes on it as an engine would load it."""
        with tempfile.TemporaryDirectory(prefix="weightcache") as scratch:
            trial = Path(scratch, "table.json")
            flashinfer.save_table(trial)
            _try(trial, check)
            write_if_changed(self._path(name), trial.read_bytes())

    def entries(self, name: str) -> int:
        return entries_in(self._path(name))

    def _path(self, name: str) -> Path:
        return self._settings.folder.table(self.environment, name)


def _try(path: Path, check: Check) -> None:
    flashinfer.forget_tables()
    flashinfer.load_table(path)
    check(path)
