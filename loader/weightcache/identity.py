"""Decides whether the model that an engine names is the one that is cached."""

import os
from collections.abc import Callable
from pathlib import Path

from weightcache import hub
from weightcache.checkpoints.checkpoint import digest_of_files, open_checkpoint
from weightcache.checkpoints.files import CONFIG_FILE, local_path, read_json, select
from weightcache.errors import InvalidModelError, ModelNotFoundError
from weightcache.protocol import messages as pb
from weightcache.protocol.fingerprint import Traits, Wanted, differences, phrase, split_hub_name
from weightcache.protocol.status import printable

# Gets the stamp of other files that hold the cached checkpoint, so that they need not be read again.
OnCopy = Callable[[str], None]


def differences_from(wanted: Wanted, reply: pb.ManifestReply, on_copy: OnCopy) -> list[str]:
    """One phrase for each field that differs, with both values."""
    return _model_differences(wanted, reply, on_copy) + differences(wanted, reply.manifest.fingerprint)


def has_own_files(wanted: Wanted, source: pb.Source) -> bool:
    """Of a hit: whether a plain load would read other files than the keeper's, or those as they are now."""
    if not (model := wanted.model):
        return False
    if os.path.exists(path := local_path(model)):
        return any(hub.snapshot_in(path).glob("*.safetensors"))
    name, revision = split_hub_name(model)
    revision = wanted.revision or revision
    if {printable(model), printable(str(path)), name}.isdisjoint(source.names):
        return True
    return bool(source.revisions) and bool(
        _revision_differences(revision, source) or hub.moved_from(source.revisions[-1], name, revision)
    )


def _model_differences(wanted: Wanted, reply: pb.ManifestReply, on_copy: OnCopy) -> list[str]:
    source, model = reply.manifest.fingerprint.source, wanted.model
    if model is None:
        return _revision_differences(wanted.revision, source)
    path, other_model = local_path(model), phrase("model", model, source.names[0])
    known = not {printable(model), printable(str(path))}.isdisjoint(source.names)
    if model and os.path.exists(path):
        found = _file_differences(hub.snapshot_in(path), reply, on_copy, known)
        return [other_model, *found] if found else []

    name, revision = split_hub_name(model)
    revision = wanted.revision or revision
    by_name = [other_model]
    if known or name in source.names:
        by_name = _revision_differences(revision, source)
        if (
            source.revisions
            and not by_name
            and (moved := hub.moved_from(source.revisions[-1], name, revision))
        ):
            revision, by_name = moved, [phrase("commit", moved, source.revisions[-1])]
        if not (by_name and source.revisions):
            return by_name
    by_content = _hub_differences(name, revision, reply, on_copy)
    return [] if by_content == [] else [*by_name, *(by_content or ())]


def _revision_differences(revision: str | None, source: pb.Source) -> list[str]:
    cached = source.revisions[:] or ["main"]  # a folder has only that one
    return (
        [] if revision is None or revision in cached else [phrase("revision", revision, " = ".join(cached))]
    )


def _file_differences(path: Path, reply: pb.ManifestReply, on_copy: OnCopy, known: bool) -> list[str]:
    fingerprint = reply.manifest.fingerprint
    try:
        try:
            files = select(path, fingerprint.source.every_file)
        except ModelNotFoundError:
            if not known:
                raise
            # The weights were deleted, or this image has only the config and the tokenizer.
            config = path / CONFIG_FILE
            return differences(Traits(config=read_json(config) if config.exists() else None), fingerprint)
        runs_code = "code_digest" in fingerprint.traits and Traits.of(fingerprint).engine == "transformers"
        code = digest_of_files(files.folder, files.code) if runs_code else None
        found = differences(Traits(config=files.json(CONFIG_FILE), code_digest=code), fingerprint)
        if files.weights_stamp in (fingerprint.source.stamp, *reply.copies):
            return found
        checkpoint, cached_bytes = open_checkpoint(files), fingerprint.source.stored_bytes
        if checkpoint.stored_bytes != cached_bytes:
            return [*found, phrase("checkpoint bytes", str(checkpoint.stored_bytes), str(cached_bytes))]
        if other_bytes := differences(Traits(digest=checkpoint.digest()), fingerprint):
            return found + other_bytes
    except (InvalidModelError, ModelNotFoundError) as error:
        return [f"the two cannot be compared, as {error}"]
    on_copy(files.weights_stamp)
    return found


def _hub_differences(
    name: str, revision: str | None, reply: pb.ManifestReply, on_copy: OnCopy
) -> list[str] | None:
    """For a name that the keeper does not know. None where nothing tells what it holds."""
    if snapshot := hub.downloaded(name, revision):
        return _file_differences(snapshot, reply, on_copy, known=False)
    fingerprint = reply.manifest.fingerprint
    cached = fingerprint.source.checksums[:]
    if not cached or "code_digest" in fingerprint.traits or not (offered := hub.ask(name, revision)):
        return None
    found = differences(Traits(config=offered.config), fingerprint)
    if offered.checksums != cached:
        found.append(
            phrase("checksums", *(" ".join(c[:12] for c in each) for each in (offered.checksums, cached)))
        )
    return found
