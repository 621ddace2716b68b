"""Finds a model, checks its files, and records which they were."""

import os
from collections.abc import Callable
from pathlib import Path

from weightcache.checkpoint.changes import survey
from weightcache.checkpoint.checkpoint import Checkpoint, digest_of_files, open_checkpoint
from weightcache.checkpoint.files import OTHER_FILES, select, usual_names
from weightcache.protocol import messages as pb
from weightcache.protocol.status import Stage, printable
from weightcache_daemon.builder.sources import checksums
from weightcache_daemon.builder.sources.locate import locate
from weightcache_daemon.settings import Settings


def examine(
    settings: Settings, caches: Path, tell: Callable[..., None], every_file: bool
) -> tuple[Checkpoint, pb.Source]:
    """`every_file` is for an engine that chooses among the folder's files by itself."""
    place = locate(settings, every_file, caches, tell)
    with_code, variant = settings.trust_remote_code, settings.variant
    files = select(place.path, every_file, variant)
    known = [*files.weights, *files.code * with_code, *place.pointers, *usual_names(variant)]
    surveyed = survey(place.path, [*known, *OTHER_FILES * every_file])
    files = select(place.path, every_file, variant)  # again, after the survey, so that any later change shows
    checkpoint = open_checkpoint(files)
    claims = checksums.claims(files)
    if of_weights := [claims[name] for name in files.weights if name in claims]:
        tell(stage=Stage.CHECKING)
        checksums.check(of_weights)
    code = files.code * with_code
    read = files.companions.keys() - files.code | {*code}
    # The weights have just been checked, and a second copy of them would take as long again.
    small = {*read, *(name for name in files.others if not name.endswith(".safetensors"))}
    edited = {name for name in small if not (name in claims and checksums.holds(claims[name]))}
    covered = {*files.weights, *files.others, *code}
    all_claimed = claims.keys() - edited >= covered
    return checkpoint, pb.Source(
        names=dict.fromkeys(printable(each) for each in (settings.name, *place.names) if each),
        revisions=place.revisions,
        path=os.fsencode(place.path),
        files=surveyed,
        stamp=files.weights_stamp,
        checksums=sorted(claims[name].checksum for name in covered) if all_claimed else (),
        patterns=[*OTHER_FILES * every_file, *["*.py"] * with_code],
        companions=digest_of_files(files.folder, read),
        stored_bytes=checkpoint.stored_bytes,
        every_file=every_file,
        subfolder=settings.subfolder,
        variant=variant,
        pickled=files.are_pickled,
        edited=bool(of_weights and edited),
    )
