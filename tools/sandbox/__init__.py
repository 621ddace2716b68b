"""Throwaway clusters, for the demo and the end-to-end tests. Not part of the distribution."""

import os
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "weightcache-sandbox"


class CannotRunError(Exception):
    """This machine lacks something. The message says what."""
