"""Finds a model, checks its files, and records which they were."""

import os
from collections.abc import Callable

from weightcache.checkpoints.checkpoint import Checkpoint, digest_of_files, open_checkpoint
from weightcache.checkpoints.files import OTHER_FILES, select
from weightcache.protocol import messages as pb
from weightcache.protocol.status import Stage, printable
from weightcache_daemon.sources import checksums
from weightcache_daemon.sources.changes import survey
from weightcache_daemon.sources.locate import locate


def examine(
    model: str, name: str | None, with_code: bool, enter: Callable[[str], None], every_file: bool = False
) -> tuple[Checkpoint, pb.Source]:
    """`every_file` is for an engine that chooses among the folder's files by itself."""
    also = OTHER_FILES if every_file else ()
    place = locate(model, with_code, lambda: enter(Stage.DOWNLOADING), also)
    files = select(place.path)
    surveyed = survey(
        place.path, [*files.weights, *(files.code if with_code else []), *place.pointers, *also]
    )
    files = select(place.path, every_file)  # again, after the survey, so that any later change shows
    checkpoint = open_checkpoint(files)
    if claims := checksums.claims(files):
        enter(Stage.CHECKING)
        checksums.check(list(claims.values()))
    strays = () if with_code else files.code
    all_claimed = claims.keys() >= files.weights.keys() and not files.others
    return checkpoint, pb.Source(
        names=dict.fromkeys(printable(each) for each in (name, *place.names) if each),
        revisions=place.revisions,
        path=os.fsencode(place.path),
        files=surveyed,
        stamp=files.weights_stamp,
        checksums=sorted(claims[each].checksum for each in files.weights) if all_claimed else (),
        companions=digest_of_files(files.folder, files.companions.keys() - strays),
        stored_bytes=checkpoint.stored_bytes,
        every_file=every_file,
    )
