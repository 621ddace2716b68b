"""Finds the function of the user's that `MODULE:FUNCTION` or `FILE.py:FUNCTION` names."""

import sys
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from weightcache.checkpoint.checkpoint import digest_of_files
from weightcache.errors import SettingsError


def code_digest(reference: str) -> str:
    """Of the function's own file, which is not run."""
    file = _file(reference)
    return digest_of_files(file.parent, [file.name])


def find(reference: str) -> Callable[..., Any]:
    place, _, name = reference.rpartition(":")
    file = _file(reference)
    if place.endswith(".py"):
        sys.path.insert(0, str(file.parent))  # as Python does for a script
        place = file.stem
    module = import_module(place)
    if Path(str(getattr(module, "__file__", ""))) != file:
        raise SettingsError(f"{file} has the name of a module that is already in use; rename it")
    function: Callable[..., Any] | None = getattr(module, name, None)
    if not callable(function):
        raise SettingsError(f"{file} has no function {name!r}; check the name")
    return function


def _file(reference: str) -> Path:
    place = reference.rpartition(":")[0]
    try:
        file = place if place.endswith(".py") else getattr(find_spec(place), "origin", None)
    except (ImportError, ValueError):
        file = None
    if not (file and Path(file).is_file()):
        raise SettingsError(f"{reference} names no file, and no module on PYTHONPATH; check it")
    if place.endswith(".py") and "." in Path(file).stem:
        raise SettingsError(f"{file} has a dot in its name, so Python cannot import it; rename it")
    return Path(file)
