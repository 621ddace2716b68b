"""Weights from outside the cache's checkpoint: a draft's, or a second model's encoder."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any, NamedTuple

from weightcache.checkpoint.checkpoint import digest_of_large_files
from weightcache.checkpoint.files import reading
from weightcache.checkpoint.stamps import Stamp, digest_of
from weightcache.errors import InvalidModelError

_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt")


class OutsideFiles(NamedTuple):
    name: str
    # A hub model's commit, or the stamps of a folder's weights. Empty if the folder has none.
    version: str
    digest: str = ""

    @classmethod
    def of(cls, name: str, config: Any) -> OutsideFiles:
        if not os.path.exists(name):
            revision = getattr(config.revision, "resolved", config.revision)
            return cls(
                name, str(getattr(getattr(config, "hf_config", None), "_commit_hash", None) or revision)
            )
        with reading(folder := Path(name)):
            stamps = [Stamp.of(folder / each) for each in _weight_files(folder)]
        return cls(name, digest_of(stamps) if stamps else "")

    def with_digest(self) -> OutsideFiles:
        """Call it after the load."""
        if not os.path.exists(self.name):
            return self
        digest = digest_of_large_files(folder := Path(self.name), _weight_files(folder))
        if OutsideFiles.of(self.name, None) != self:
            raise InvalidModelError(f"{self.name} changed while it was read; try again")
        return self._replace(digest=digest)

    def is_like(self, cached: OutsideFiles) -> bool:
        """Files that are simply gone contradict nothing."""
        if self.name == cached.name and self.version in (cached.version, ""):
            return True
        return bool(cached.digest and self.version) and self.with_digest().digest == cached.digest


def _weight_files(folder: Path) -> list[str]:
    return sorted(
        str(path.relative_to(folder)) for path in folder.rglob("*") if path.suffix in _WEIGHT_SUFFIXES
    )
