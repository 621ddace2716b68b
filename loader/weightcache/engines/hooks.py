"""Finds what we use of an engine. No release is refused for its number, but only for what it lacks."""

from __future__ import annotations

from collections.abc import Sequence
from pkgutil import resolve_name
from typing import Any

from weightcache.errors import SettingsError


def find(title: str, places: Sequence[str], known_releases: str) -> Any:
    for place in places:
        try:
            return resolve_name(place)
        except (ImportError, AttributeError) as error:
            cause = error
    raise SettingsError(
        f"this {title} has no {' or '.join(places)} ({cause}); "
        f"use {title} {known_releases}, or a later weightcache",
        reason="UnsupportedVersion",
    )
