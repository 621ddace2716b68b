"""`from_pretrained`, and its fallback to disk."""

from __future__ import annotations

import logging
import os
from collections import Counter
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

from weightcache.checkpoint.identity import Match, OnCopy
from weightcache.client.attachment import Attachment, attaching
from weightcache.client.lease import tally
from weightcache.client.options import AttachOptions, Mode, OnLoss
from weightcache.errors import CacheMissError, SettingsError, WeightCacheError
from weightcache.memory.host_tier import Offload
from weightcache.memory.host_tier import check as check_offload
from weightcache.protocol import messages as pb
from weightcache.protocol.manifest import DEFAULT_COMPONENT
from weightcache.protocol.sockets import SocketDir
from weightcache.protocol.status import Result, printable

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
    mode: Mode = "share",
    release: bool = False,
    on_loss: OnLoss | None = None,
    offload: Offload = "layers",
    **options: Any,
) -> Any:
    """Stand in for `model_class.from_pretrained(model, **options)`, on the keeper's weights.

    With no `model`, take whichever one the keeper holds. With `fallback`, load a named model from disk where
    the cache cannot give it. `offload` is that of `Attachment.assign`, and the other arguments are those of
    `attach`.

    It is a miss if `dtype`, a config value, `quantization_config`, `device_map`, `distributed_config`,
    `trust_remote_code` or the version of transformers differs from the keeper's, or if peft would apply an
    adapter that lies beside the weights. Options that choose or fetch files are followed, as are
    `attn_implementation`, `experts_implementation`, `generation_config`, `use_cache`, `return_dict`,
    `output_attentions` and `output_hidden_states`. Any other is a miss.

    Any class whose weights are all in the checkpoint is a hit, unless it needs tensors that the keeper's
    class does not, and those are sharded over ranks or would have to be fused or split.
    """
    from weightcache.engines.transformers import model as adapter
    from weightcache.engines.transformers import ranks
    from weightcache.engines.transformers.request import Request

    if not isinstance(model_class, type):
        raise SettingsError(
            f"the first argument is a class such as AutoModelForCausalLM, not {model_class!r}"
        )
    check_offload(offload)
    name = None if model is None else os.fspath(model)
    holding = AttachOptions.resolve(mode, release, on_loss, timeout)
    request = Request.parse(model_class, name, options)

    def attached() -> Any:
        matches, blanks = [], []

        def check(reply: pb.ManifestReply, on_copy: OnCopy) -> list[str]:
            matches.append(request.match(reply, on_copy))
            return matches[-1].differences

        def prepare(manifest: pb.Manifest) -> None:
            blanks.append(adapter.blank_model(request, manifest))

        with attaching(socket_dir, component, request.rank, holding, check, prepare) as attachment:
            built = adapter.complete(blanks.pop(), request, matches[-1], attachment, offload)
        return remember(built, attachment)

    def allow_fallback(error: WeightCacheError) -> None:
        if not fallback or name is None:
            raise error
        note_fallback(socket_dir, name, error)

    built = None
    try:
        built = attached()
    except WeightCacheError as error:
        allow_fallback(error)
    if built is None:  # outside the handler, whose traceback would keep the mapping
        built = adapter.load_from_disk(model_class, str(name), options)
    if request.parallel and not ranks.all_agree(attachment_of(built), built.device):
        del built
        allow_fallback(CacheMissError("the ranks did not all attach to one checkpoint; start them again"))
        built = adapter.load_from_disk(model_class, str(name), options)
    return built


def for_warm_up(
    cache: Attachment, ranks: int, model_class: Any, offload: Offload, options: dict[str, Any]
) -> Any:
    """As `from_pretrained`, on weights that a builder has mapped."""
    from weightcache.engines.transformers import model as adapter
    from weightcache.engines.transformers.request import ENGINE, Request

    if (engine := cache.traits.engine) != ENGINE:
        raise CacheMissError(f"{cache.manifest.key.component!r} has the {engine} engine; use its tensors")
    if ranks > 1:
        options.setdefault("distributed_config", {"tp_size": ranks})
    request = Request.parse(model_class, cache.manifest.fingerprint.source.names[0], options)
    blank = adapter.blank_model(request, cache.manifest)
    return remember(adapter.complete(blank, request, Match([]), cache, offload), cache)


def note_fallback(socket_dir: str | os.PathLike[str] | None, name: str, error: WeightCacheError) -> None:
    _fallbacks[error.reason] += 1
    with suppress(SettingsError):  # no socket folder is set
        tally(SocketDir.locate(socket_dir), Result.FALLBACK, error.reason)
    log.warning("loading %s from disk: %s", printable(name), printable(str(error)))


def remember(model: Any, attachment: Attachment) -> Any:
    _attachments[model] = attachment
    return model


def attachment_of(model: Any) -> Attachment | None:
    """The attachment behind a model from `from_pretrained`, or None if it came from disk."""
    return _attachments.get(model)


def fallback_counts() -> dict[str, int]:
    """How often this process has fallen back to disk, by reason."""
    return dict(_fallbacks)
