"""The models of a rank that a user has started: from the keeper, or else from disk."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from types import SimpleNamespace

import torch

from weightcache.checkpoint import identity
from weightcache.client.attachment import Attachment, attaching, peek
from weightcache.client.lease import count_miss
from weightcache.client.options import AttachOptions
from weightcache.engines.ranks.files import OutsideFiles
from weightcache.engines.ranks.load import RankLoad
from weightcache.engines.ranks.models import TARGET, record_of, weights_of
from weightcache.engines.replay import replaying
from weightcache.engines.replay.record import LoadRecord
from weightcache.engines.transformers.pretrained import note_fallback, remember
from weightcache.errors import CacheMissError, WeightCacheError
from weightcache.memory import devices
from weightcache.protocol import messages as pb
from weightcache.protocol.fingerprint import Traits, Wanted, differences, origin
from weightcache.protocol.manifest import DEFAULT_COMPONENT, resident_bytes
from weightcache.protocol.sockets import SocketDir

DRAFT_COMPONENT = "draft"
# The target's, with its name. It also has the drafts that were built with it.
_targets: list[tuple[str, Attachment]] = []


class Attaching:
    def __init__(self, fallback: bool) -> None:
        self._fallback = fallback
        self._holding = AttachOptions.resolve("share", False, None, None)

    def model(self, load: RankLoad, is_draft: bool) -> torch.nn.Module:
        try:
            load.check_supported()
            if not is_draft:
                _targets.clear()
                model, cache = self._attach(load, DEFAULT_COMPONENT, load.of_all_ranks)
                _targets.append((load.name, cache))
                load.share_caches(cache.manifest)
                return model
            if draft := self._draft(load):
                return draft
            load.log.info("The cache does not hold the draft model %s, which loads from disk", load.name)
        except WeightCacheError as error:
            if not self._fallback:
                raise
            note_fallback(None, load.name, error)
        return load.from_disk()  # outside the handler, whose traceback would keep the mapping

    def external_bytes(self, load: RankLoad) -> int:
        """Waits for the build, as the engine measures the free memory next. It counts after a miss too."""
        try:
            load.check_supported()
            manifests = [self._manifest(DEFAULT_COMPONENT, load.rank), self._separate_draft(load)]
        except WeightCacheError as error:
            if self._fallback:
                return 0
            if isinstance(error, CacheMissError):
                count_miss(SocketDir.locate(None), "NotCached", error)
            raise
        here = devices.current_id() if load.device.type == "cuda" else "cpu"
        return sum(resident_bytes(each) for each in manifests if each and each.device == here)

    def _attach(
        self, load: RankLoad, component: str, of_all_ranks: Callable[[str | None], list[str | None]]
    ) -> tuple[torch.nn.Module, Attachment]:
        records: list[LoadRecord] = []

        def check(reply: pb.ManifestReply, on_copy: identity.OnCopy) -> list[str]:
            if found := differences(Traits(engine=load.engine), reply.manifest.fingerprint):
                return found
            records.extend(filter(None, [record_of(reply.manifest, TARGET)]))
            wanted = Wanted(model=load.name, revision=load.revision)
            return identity.differences_from(wanted, reply, on_copy) or _differences(load, records[-1], [])

        origins = None
        try:
            with attaching(None, component, load.rank, self._holding, check) as cache:
                origins = of_all_ranks(
                    origin(cache.manifest.fingerprint) if cache.device == load.device else None
                )
                if cache.device != load.device:
                    raise CacheMissError(
                        f"rank {load.rank} runs on {load.device}, and its weights are on {cache.device}; "
                        "give the engine the keeper's GPUs, in the same order"
                    )
                if len(set(origins)) > 1:
                    raise CacheMissError("the ranks did not all attach to one checkpoint; start them again")
                return _replay(load, records[-1], cache, TARGET), cache
        except WeightCacheError:
            if origins is None:
                of_all_ranks(None)  # the others wait for this rank's word
            raise

    def _draft(self, load: RankLoad) -> torch.nn.Module | None:
        role = load.draft_role
        for target_name, cache in _targets:
            own = [] if load.name == target_name else [OutsideFiles.of(load.name, load.model_config)]
            if record := record_of(cache.manifest, role):
                if not (found := _differences(load, record, own)):
                    return _replay(load, record, cache, role)
                load.log.warning("The cache holds another draft model: %s", "; ".join(found))
        if _targets and self._separate_draft(load):
            return self._attach(load, DRAFT_COMPONENT, lambda word: [word])[0]
        return None

    def _separate_draft(self, load: RankLoad) -> pb.Manifest | None:
        if not load.has_independent_draft:
            return None
        try:
            return self._manifest(DRAFT_COMPONENT, load.rank)
        except CacheMissError:
            return None

    def _manifest(self, component: str, rank: int) -> pb.Manifest:
        return peek(SocketDir.locate(None), component, rank, self._holding.timeout)


def await_build() -> None:
    """The attach that follows reports what is wrong."""
    with suppress(WeightCacheError):
        Attaching(False)._manifest(DEFAULT_COMPONENT, 0)


def attached_to() -> tuple[str, bytes] | None:
    """This rank's checkpoint and the key of its shard, unless it has loaded from disk."""
    for _, cache in _targets:
        return origin(cache.manifest.fingerprint), cache.manifest.key.SerializeToString()
    return None


def _differences(load: RankLoad, record: LoadRecord, own: list[OutsideFiles]) -> list[str]:
    """`own` is the model's files, unless they are the cache's checkpoint."""
    wanted = load.stated_request()
    found = [
        each
        for name in wanted
        for each in replaying.differences(name, wanted[name], record.request.get(name))
    ]
    cached = [OutsideFiles(*each) for each in record.sources]
    # The config names any others, and it has just been compared.
    others = [OutsideFiles.of(at.name, SimpleNamespace(revision=at.version)) for at in cached[len(own) :]]
    if len(own) > len(cached):
        return [*found, f"weights: wanted {load.name}, cached those in the target's checkpoint"]
    pairs = zip([*own, *others], cached, strict=True)
    return found or [
        f"weights: wanted {now.name} as it is now, cached {then.name}"
        for now, then in pairs
        if not now.is_like(then)
    ]


def _replay(load: RankLoad, record: LoadRecord, cache: Attachment, role: str) -> torch.nn.Module:
    with load.replaying(record.request):
        model = replaying.replay(load, record, weights := weights_of(cache, role))
    load.log.info("Attached to %d cached tensors of %s", len(weights), load.name)
    return remember(model, cache)  # type: ignore[no-any-return]
