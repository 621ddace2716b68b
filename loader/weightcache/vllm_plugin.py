"""vLLM's `--load-format weightcache`: what to attach to, when to load from disk, and the memory budget."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any

from weightcache import devices, identity, rpc
from weightcache.attachment import attaching
from weightcache.devices.host import HOST_ID
from weightcache.errors import CacheMissError, SettingsError, WeightCacheError
from weightcache.lease import Lease, tally
from weightcache.pretrained import note_fallback, remember
from weightcache.protocol import messages as pb
from weightcache.protocol.command_lines.dialects import PLUGIN
from weightcache.protocol.fingerprint import Traits, Wanted, differences, origin
from weightcache.protocol.manifest import DEFAULT_COMPONENT
from weightcache.protocol.services import GET_STATUS
from weightcache.protocol.sockets import SocketDir
from weightcache.protocol.status import Result
from weightcache.terms import Terms

if TYPE_CHECKING:
    import torch

    from weightcache.adapters.vllm import Load

log = logging.getLogger("vllm.weightcache")  # vLLM shows only its own loggers

LOAD_FORMAT = "weightcache"
DRAFT_COMPONENT = "draft"


def register() -> None:
    """The entry point. vLLM calls it in every process, whatever the format, and lets an error end that."""
    try:
        from weightcache.adapters import vllm

        vllm.register(LOAD_FORMAT, Plugin)
    except Exception as error:
        log.warning("--load-format %s is not available: %s: %s", LOAD_FORMAT, type(error).__name__, error)


class Plugin:
    def __init__(self, options: Any) -> None:
        is_known = isinstance(options, Mapping) and options.keys() <= {"fallback"}
        if not (is_known and isinstance(options.get("fallback", False), bool)):
            raise SettingsError(
                f'--model-loader-extra-config takes only {{"fallback": true}} or false here, not {options!r}'
            )
        self._fallback: bool = options.get("fallback", False)
        self._terms = Terms.resolve("share", False, None, None)

    def model(self, load: Load) -> torch.nn.Module:
        from weightcache.adapters import vllm

        try:
            vllm.check_version()
            if not load.is_draft:
                return self._attached(load, DEFAULT_COMPONENT)
            if all(load.of_all_ranks(DRAFT_COMPONENT if _is_draft_cached(load) else None)):
                return self._attached(load, DRAFT_COMPONENT)
            log.info("The cache does not hold the draft model %s, which loads from disk", load.name)
        except WeightCacheError as error:
            if not self._fallback:
                raise
            note_fallback(None, load.name, error)
        return load.from_disk()  # outside the handler, whose traceback would keep the mapping

    def external_bytes(self, load: Load) -> int:
        """What the keeper holds for this rank. It counts after a miss too, if it is on this GPU."""
        try:
            load.check_supported()
        except WeightCacheError:
            if not self._fallback:
                raise
        try:
            folder = SocketDir.locate(None)
            # Waits for the fill: vLLM measures the free memory next.
            Lease(
                folder, pb.Acquire(component=DEFAULT_COMPONENT, rank=load.rank), self._terms.timeout
            ).close()
            shards = _served(folder)
        except WeightCacheError as error:
            if self._fallback:
                return 0
            if isinstance(error, CacheMissError):
                tally(folder, Result.MISS, "NotCached")
            raise
        used = (DEFAULT_COMPONENT, DRAFT_COMPONENT) if load.has_standalone_draft else (DEFAULT_COMPONENT,)
        here = devices.current_id() if load.device.type == "cuda" else HOST_ID
        ours = (at for at in shards if at.key.component in used and at.key.rank == load.rank)
        return sum(at.resident_bytes for at in ours if at.device == here)

    def _attached(self, load: Load, component: str) -> torch.nn.Module:
        from weightcache.adapters import vllm

        load.check_supported()
        traits = replace(load.traits(), engine=PLUGIN)
        wanted = Wanted(**asdict(traits), model=load.name, revision=load.revision)

        def check(reply: pb.ManifestReply, on_copy: identity.OnCopy) -> list[str]:
            return (
                differences(Traits(engine=PLUGIN), reply.manifest.fingerprint)
                or identity.differences_from(wanted, reply, on_copy)
                or vllm.differences(load, reply.manifest.engine_data)
            )

        origins = None
        try:
            with attaching(None, component, load.rank, self._terms, check) as cache:
                origins = load.of_all_ranks(
                    origin(cache.manifest.fingerprint) if cache.device == load.device else None
                )
                if cache.device != load.device:
                    raise CacheMissError(
                        f"rank {load.rank} runs on {load.device}, and its weights are on {cache.device}; "
                        "give vLLM the keeper's GPUs, in the same order"
                    )
                if len(set(origins)) > 1:
                    raise CacheMissError("the ranks did not all attach to one checkpoint; start them again")
                model = vllm.assemble(load, cache.tensors, cache.manifest.engine_data)
        except WeightCacheError:
            if origins is None:
                load.of_all_ranks(None)  # the others wait for this rank's word
            raise
        if cache.manifest.preparation.tuning.verdict.status:
            vllm.share_tuning()
        log.info("Attached to %d cached tensors of %s", len(cache.tensors), load.name)
        return remember(model, cache)  # type: ignore[no-any-return]


def _is_draft_cached(load: Load) -> bool:
    """Its target came first, and has waited for the keeper or reported that there is none."""
    try:
        shards = _served(SocketDir.locate(None))
    except WeightCacheError:
        return False
    return load.has_standalone_draft and any(each.key.component == DRAFT_COMPONENT for each in shards)


def _served(folder: SocketDir) -> list[pb.ShardStatus]:
    return [each for each in rpc.call(folder, GET_STATUS, pb.StatusRequest()).shards if not each.retired]
