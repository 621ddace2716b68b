"""Decides whether the model that an engine names is the one that is cached."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from weightcache.checkpoint import hub
from weightcache.checkpoint.checkpoint import digest_of_files, open_checkpoint
from weightcache.checkpoint.files import CONFIG_FILE, Files, local_path, read_json, select
from weightcache.checkpoint.hub import Lookup
from weightcache.checkpoint.stamps import hides_edits
from weightcache.engines.registry import RUN_MODEL_CODE
from weightcache.errors import InvalidModelError, ModelNotFoundError
from weightcache.protocol import messages as pb
from weightcache.protocol.fingerprint import (
    Traits,
    Wanted,
    compare,
    differences,
    engine_of,
    phrase,
    split_hub_name,
)
from weightcache.protocol.status import printable

# Gets the stamp of other files that hold the cached checkpoint, so that they need not be read again.
OnCopy = Callable[[str], None]
_WEIGHTS = ("*.safetensors", "pytorch_model*.bin")


class OtherCommit(str):
    """The difference that the cache's own name and revision now mean another commit."""

    commit: str


@dataclass(frozen=True)
class Match:
    # One phrase for each field that differs, with both values.
    differences: list[str]
    # The engine's own copy of the model, whose settings come before the keeper's.
    folder: Path | None = None
    # Whether a file that the folder lacks is no part of the model, and not merely left out.
    is_whole: bool = False
    files: Files | None = None

    def after(self, *causes: str) -> "Match":
        """A miss is explained by these first. A hit stays one."""
        return replace(self, differences=[*causes, *self.differences]) if self.differences else self


def differences_from(wanted: Wanted, reply: pb.ManifestReply, on_copy: OnCopy) -> list[str]:
    return match(wanted, reply, on_copy).differences


def match(wanted: Wanted, reply: pb.ManifestReply, on_copy: OnCopy, lookup: Lookup | None = None) -> Match:
    """With no `lookup`, an engine means the files that the keeper chose."""
    found = _Comparison(wanted, reply, on_copy, lookup).run()
    return replace(found, differences=found.differences + differences(wanted, reply.manifest.fingerprint))


class _Comparison:
    def __init__(
        self, wanted: Wanted, reply: pb.ManifestReply, on_copy: OnCopy, lookup: Lookup | None
    ) -> None:
        self._wanted, self._copies, self._on_copy = wanted, reply.copies, on_copy
        self._fingerprint = reply.manifest.fingerprint
        source = self._source = self._fingerprint.source
        model = wanted.model or ""
        self._name, suffix = split_hub_name(model)
        self._revision = wanted.revision or suffix
        self._path = local_path(model)
        names = {printable(model), printable(str(self._path)), self._name}
        self._is_named = not names.isdisjoint(source.names)
        lookup = self._lookup = lookup or Lookup(source.subfolder * self._is_named, source.variant)
        if not model:  # whichever is cached, unless the engine says more
            subfolder, variant = lookup.subfolder or source.subfolder, lookup.variant or source.variant
            self._lookup = replace(lookup, subfolder=subfolder, variant=variant)
        self._subfolder = source.subfolder
        if model and os.fsencode(self._path / self._lookup.subfolder) == source.path:
            self._is_named, self._subfolder = True, self._lookup.subfolder  # however the path is split

    def run(self) -> Match:
        model, source = self._wanted.model, self._source
        if model is None:
            return Match(self._other_revision() + self._other_files())
        other_model = phrase("model", model, source.names[0])
        if model and os.path.exists(self._path):
            found = self._on_disk(hub.snapshot_in(self._path) / self._lookup.subfolder)
            return found if self._is_named else found.after(other_model)
        if self._is_named and not (source.revisions and self._name == source.names[-1]):
            return Match(self._other_revision() + self._other_files())  # no hub knows it by this name
        return self._on_hub(other_model)

    def _on_disk(self, path: Path) -> Match:
        try:
            if files := self._files_in(path):
                return self._by_files(files)
            # The weights were deleted, or this image has only the config and the tokenizer.
            return self._by_config(path, self._other_files())
        except (InvalidModelError, ModelNotFoundError) as error:
            return Match([f"the two cannot be compared, as {error}"])

    def _files_in(self, path: Path) -> Files | None:
        """None if it goes by the cached model's name and has no such weights."""
        lookup = self._lookup
        try:
            # A keeper also serves layouts that the engine alone cannot load.
            files = (lookup.choose and lookup.choose(path)) or select(
                path, self._source.every_file, lookup.variant
            )
            if lookup.pickled not in (None, files.are_pickled):
                raise ModelNotFoundError(f"{path} has no weights for use_safetensors={not lookup.pickled}")
        except (InvalidModelError, ModelNotFoundError) as error:
            left = (file for pattern in _WEIGHTS for file in path.glob(pattern) if file.exists())
            if self._is_named and (
                isinstance(error, ModelNotFoundError) or not (path.is_file() or any(left))
            ):
                return None
            raise
        return files

    def _on_hub(self, other_model: str) -> Match:
        name, source, lookup = self._name, self._source, self._lookup
        commit = hub.commit_of(name, self._revision, lookup)
        causes = self._other_commit(commit) + self._other_files() if self._is_named else [other_model]
        if not commit:
            return Match(causes)
        try:
            files = hub.downloaded(name, commit, lookup, source.every_file)
            if files and files.are_pickled and not (source.pickled or lookup.pickled or lookup.is_offline):
                files = None  # a load would look for safetensors on the hub first
            # An engine that chooses its own files downloads fewer than the keeper has digested.
            is_comparable = files and not source.every_file
            if not causes:
                if files and is_comparable:
                    return replace(self._by_files(files), is_whole=lookup.is_offline)
                return self._by_config(hub.cached_folder(name, commit, lookup), [])
            if not is_comparable and (found := self._by_checksums(commit)):
                return found.after(*causes)
            if not files:
                return Match(causes)
            hub.fetch_settings(name, commit, lookup)
            return self._by_files(files).after(*causes)
        except InvalidModelError as error:
            return Match([*causes, f"the two cannot be compared, as {error}"])

    def _other_revision(self) -> list[str]:
        cached = self._source.revisions[:] or ["main"]  # a folder has only that one
        wanted = self._revision
        return [] if wanted is None or wanted in cached else [phrase("revision", wanted, " = ".join(cached))]

    def _other_commit(self, commit: str | None) -> list[str]:
        cached = self._source.revisions[-1]
        if commit != cached and (found := self._other_revision()):
            return found
        if commit not in (None, cached):
            moved = OtherCommit(phrase("commit", str(commit), cached))
            moved.commit = str(commit)
            return [moved]
        return [phrase("config", "the hub's", "an edited one")] * self._source.edited

    def _other_files(self) -> list[str]:
        lookup, source = self._lookup, self._source
        return [
            *compare("subfolder", lookup.subfolder or None, self._subfolder or None),
            *compare("variant", lookup.variant or None, source.variant or None),
            *(
                ()
                if lookup.pickled is None
                else compare("use_safetensors", not lookup.pickled, not source.pickled)
            ),
        ]

    def _by_config(self, folder: Path | None, found: list[str]) -> Match:
        config = read_json(folder / CONFIG_FILE) if folder and (folder / CONFIG_FILE).exists() else None
        return Match(found + differences(Traits(config=config), self._fingerprint), folder)

    def _by_files(self, files: Files) -> Match:
        fingerprint = self._fingerprint
        runs_code = "code_digest" in fingerprint.traits and engine_of(fingerprint) in RUN_MODEL_CODE
        code = digest_of_files(files.folder, files.code) if runs_code else None
        found = differences(Traits(config=files.json(CONFIG_FILE), code_digest=code), fingerprint)
        return Match(found + self._other_bytes(files), files.folder, is_whole=True, files=files)

    def _other_bytes(self, files: Files) -> list[str]:
        is_known = files.weights_stamp in (self._source.stamp, *self._copies)
        if is_known and not any(hides_edits(files.folder / name) for name in {*files.weights, *files.others}):
            return []
        checkpoint, cached_bytes = open_checkpoint(files), self._source.stored_bytes
        if checkpoint.stored_bytes != cached_bytes:
            return [phrase("checkpoint bytes", str(checkpoint.stored_bytes), str(cached_bytes))]
        found = differences(Traits(digest=checkpoint.digest()), self._fingerprint)
        if not (found or is_known):
            self._on_copy(files.weights_stamp)
        return found

    def _by_checksums(self, commit: str) -> Match | None:
        cached = self._source.checksums[:]
        if not (cached and (offered := hub.ask(self._name, commit, self._lookup, self._source.patterns))):
            return None
        shown = (" ".join(checksum[:12] for checksum in each) for each in (offered.checksums, cached))
        found = self._by_config(offered.folder, []).differences
        found += [phrase("checksums", *shown)] * (offered.checksums != cached)
        return Match(found, offered.folder, is_whole=True)
