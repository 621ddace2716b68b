"""The models of a rank that a user has started: from the keeper, or else from disk."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch

from weightcache.checkpoint import identity
from weightcache.client.attachment import Attachment, attaching, peek
from weightcache.client.lease import count_miss, tally
from weightcache.client.options import AttachOptions
from weightcache.engines.ranks.files import OutsideFiles
from weightcache.engines.ranks.load import RankLoad
from weightcache.engines.ranks.models import TARGET, record_of, weights_of
from weightcache.engines.registry import shares_across_releases
from weightcache.engines.replay import replaying, sharing
from weightcache.engines.replay.record import LoadRecord
from weightcache.engines.transformers.pretrained import note_fallback, remember
from weightcache.errors import CacheMissError, WeightCacheError
from weightcache.memory import devices
from weightcache.protocol import messages as pb
from weightcache.protocol.fingerprint import Traits, Wanted, differences, origin
from weightcache.protocol.manifest import DEFAULT_COMPONENT, resident_bytes
from weightcache.protocol.sockets import SocketDir
from weightcache.protocol.status import Result

DRAFT_COMPONENT = "draft"
# The target's, with its name. It also has the drafts that were built with it.
_targets: list[tuple[str, Attachment]] = []
_RENAMED_BY_RELEASES: dict[str, Any] = dict.fromkeys(
    ("engine_version", "architecture", "quantization", "kernel_backends")
)
# What each load has taken for a while, beyond what torch counts.
passing_bytes = [0]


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
            if found := identity.differences_from(wanted, reply, on_copy):
                return found
            if _other_release(load, reply.manifest):
                return differences(replace(load.traits(), **_RENAMED_BY_RELEASES), reply.manifest.fingerprint)
            return _differences(load, records[-1], [])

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
                if difference := _other_release(load, cache.manifest):
                    return _share(load, cache, difference), cache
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
                if difference := _other_release(load, cache.manifest):
                    return _share(load, cache, difference)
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


def _other_release(load: RankLoad, manifest: pb.Manifest) -> str | None:
    """The difference, if this engine can share across it."""
    if not shares_across_releases(load.engine, manifest.transport):
        return None
    wanted = Traits(engine_version=load.traits().engine_version)
    return next(iter(differences(wanted, manifest.fingerprint)), None)


def _share(load: RankLoad, cache: Attachment, difference: str) -> torch.nn.Module:
    load.log.warning("Reading %s from disk, to compare it with the cache (%s)", load.name, difference)
    tally(SocketDir.locate(None), Result.FALLBACK, "OtherRelease")
    try:
        with load.replaying(load.request()):
            model, passing = sharing.load_sharing(load, filter(cache.holds, cache.tensors.values()))
    except (OSError, RuntimeError, CacheMissError) as error:
        raise CacheMissError(f"{difference}, and a load beside the cache has failed: {error}") from error
    passing_bytes.append(passing)
    own = sum(each.nbytes for each in model.parameters() if not cache.holds(each))
    load.log.info("Attached to the cached tensors that are equal, and kept %.1f MiB of its own", own / 2**20)
    return remember(model, cache)  # type: ignore[no-any-return]


def _replay(load: RankLoad, record: LoadRecord, cache: Attachment, role: str) -> torch.nn.Module:
    with load.replaying(record.request):
        model = replaying.replay(load, record, weights := weights_of(cache, role))
    load.log.info("Attached to %d cached tensors of %s", len(weights), load.name)
    return remember(model, cache)  # type: ignore[no-any-return]
