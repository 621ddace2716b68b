"""Keeps Python's collector off the objects that a rank has imported.

vLLM freezes them before it loads, and thaws them at its first capture of graphs. Every later collection
of its start then walks them all again.
"""

import functools
import gc
from collections.abc import Callable
from typing import Any
from unittest import mock

from weightcache.engines.vllm.hooks import hook


@functools.cache
def keep_imports_frozen() -> None:
    worker, warm_up = hook("worker_class"), _without_thawing(hook("compile_or_warm_up_model"))

    def warm_up_and_freeze(*arguments: Any, **options: Any) -> Any:
        result = warm_up(*arguments, **options)
        gc.freeze()  # as vLLM does at this point, so that no collection delays a token
        return result

    worker.determine_available_memory = _without_thawing(hook("determine_available_memory"))
    worker.compile_or_warm_up_model = warm_up_and_freeze


def _without_thawing(step: Callable[..., Any]) -> Callable[..., Any]:
    """Nothing more is frozen either, or garbage that holds GPU memory would stay."""
    return mock.patch.multiple(gc, freeze=lambda: None, unfreeze=lambda: None)(step)
