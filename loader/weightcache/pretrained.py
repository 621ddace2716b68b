"""`from_pretrained`, and its fallback to disk."""

from __future__ import annotations

import logging
import os
from collections import Counter
from typing import Any
from weakref import WeakKeyDictionary

from weightcache.attachment import Attachment, attach
from weightcache.errors import SettingsError, WeightCacheError
from weightcache.protocol.manifest import DEFAULT_COMPONENT

log = logging.getLogger("weightcache")

_attachments: WeakKeyDictionary[Any, Attachment] = WeakKeyDictionary()
_fallbacks: Counter[str] = Counter()


def from_pretrained(
    model_class: Any,
    model: str | os.PathLike[str] | None = None,
    *,
    socket_dir: str | os.PathLike[str] | None = None,
    component: str = DEFAULT_COMPONENT,
    timeout: float | None = None,
    fallback: bool = False,
    **options: Any,
) -> Any:
    """Stand in for `model_class.from_pretrained(model, **options)`, on the keeper's weights.

    With no `model`, take whichever one the keeper holds. With `fallback`, load a named model from
    disk where the cache cannot give it.
    """
    from weightcache.adapters import transformers as adapter

    if not isinstance(model_class, type):
        raise SettingsError(
            f"the first argument is a class such as AutoModelForCausalLM, not {model_class!r}"
        )
    name = None if model is None else os.fspath(model)
    try:
        request = adapter.Request.parse(name, options)
        attachment = attach(socket_dir, component=component, timeout=timeout, wanted=request.wanted)
        built = adapter.build(model_class, request, attachment)
    except WeightCacheError as error:
        if not fallback or name is None:
            raise
        _fallbacks[error.reason] += 1
        log.warning("loading %s from disk: %s", name, str(error))
    else:
        _attachments[built] = attachment
        return built
    return adapter.load_from_disk(model_class, name, options)


def attachment_of(model: Any) -> Attachment | None:
    """The attachment behind a model from `from_pretrained`, or None if it came from disk."""
    return _attachments.get(model)


def fallback_counts() -> dict[str, int]:
    """How often this process has fallen back to disk, by reason."""
    return dict(_fallbacks)
