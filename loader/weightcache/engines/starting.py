"""Waits for the keeper, and gives an engine the arguments and the environment with which it attaches."""

import logging
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass

from weightcache.client.attachment import peek
from weightcache.client.lease import count_miss, tally
from weightcache.engines import hub_copy
from weightcache.engines.base import Recipe
from weightcache.engines.command import Command
from weightcache.engines.dialect import LOAD_FORMAT, MODEL, TRIPPED, Dialect
from weightcache.engines.options import Options
from weightcache.errors import CacheMissError, UnavailableError
from weightcache.memory.devices import usage
from weightcache.protocol import messages as pb
from weightcache.protocol.manifest import DEFAULT_COMPONENT, resident_bytes
from weightcache.protocol.sockets import SOCKET_DIR_VARIABLE, TIMEOUT_VARIABLE, SocketDir
from weightcache.protocol.status import Result
from weightcache.tuning import caches

log = logging.getLogger("weightcache")

_VISIBLE = "CUDA_VISIBLE_DEVICES"
_SERVED_NAME = "--served-model-name"
_READ_THE_CHECKPOINT = (
    *("auto", "hf", "safetensors", "fastsafetensors", "instanttensor", "runai_streamer"),
    *("ipc_cache", "weightcache"),
)


@dataclass(frozen=True)
class AttachedStart:
    arguments: Sequence[str]
    gpus: Sequence[str] = ()
    weight_bytes: int = 0

    def explain_failure(self) -> None:
        """Call it once the engine has gone. Its own error would say no more than that memory ran out."""
        for sentence in usage.describe(self.gpus, self.weight_bytes):
            log.error("weightcache: without the engine, %s", sentence)


def prepare(command: Command, folder: SocketDir, timeout: float | None, fallback: bool) -> AttachedStart:
    """Changes this process's environment, which the engine inherits."""
    seconds = math.inf if timeout is None else timeout
    try:
        manifest = peek(folder, DEFAULT_COMPONENT, 0, seconds)
        recipe, source = Recipe.of(manifest), manifest.fingerprint.source
        built_with = Options.parse(command.engine.dialect, recipe.arguments if recipe else ())
        _check_reach(command.options, built_with, source, folder)
    except (UnavailableError, CacheMissError) as error:
        if not fallback:
            raise
        log.warning("weightcache: loading from disk, since %s", error)
        tally(folder, Result.FALLBACK, error.reason)
        os.environ.update((launch := command.engine.loading(command.written)).environment)
        return AttachedStart(launch.words)
    caches.follow(manifest.preparation)
    if recipe and source.revisions and command.options.get(MODEL) == source.names[-1]:
        os.environ.update(hub_copy.environment_for(command.options, built_with, source))
    launch = command.engine.attaching(_off_the_store(command, source), command.options, manifest, fallback)
    os.environ.update(
        launch.environment, **{SOCKET_DIR_VARIABLE: str(folder.path), TIMEOUT_VARIABLE: str(seconds)}
    )
    gpus = list(recipe.gpus) if recipe else []
    # A privileged container sees every GPU.
    if (
        gpus
        and (visible := usage.visible(os.environ.get(_VISIBLE)))[: len(gpus)] != gpus
        and set(gpus) <= set(visible)
    ):
        os.environ[_VISIBLE] = ",".join(gpus)
    return AttachedStart(launch.words, gpus, resident_bytes(manifest))


def disarm(dialect: Dialect) -> None:
    """Call it once this engine is sure to attach, or to say why not."""
    if os.environ.get(dialect.tripwire) == TRIPPED:
        del os.environ[dialect.tripwire]


def _check_reach(engine: Options, built_with: Options, source: pb.Source, folder: SocketDir) -> None:
    """Our loader never sees these: it replaces the load format, and a URL has the engine replace it."""
    asked, cached = (each.get(LOAD_FORMAT) or "auto" for each in (engine, built_with))
    if asked not in (cached, *_READ_THE_CHECKPOINT):
        miss = CacheMissError(f"{LOAD_FORMAT}: wanted {asked}, cached {cached}")
    elif (url := _url(engine)) and url.rstrip("/") not in [each.rstrip("/") for each in source.names]:
        miss = CacheMissError(f"model: wanted {url}, cached {' or '.join(source.names)}")
    else:
        return
    count_miss(folder, "Incompatible", miss)
    raise miss


def _url(engine: Options) -> str | None:
    return model if "://" in (model := engine.get(MODEL) or "") else None


def _off_the_store(command: Command, source: pb.Source) -> Options:
    """The keeper's folder has the config."""
    written, path = command.written, os.fsdecode(source.path)
    if not (url := _url(command.options)):
        return written
    words = [
        word.replace(url, path) if option.flag == MODEL else word
        for option in written.given
        for word in option.words
    ]
    words += [] if written.get(MODEL) else [f"{MODEL}={path}"]  # the URL is in a --config file
    words += [] if command.options.get(_SERVED_NAME) else [f"{_SERVED_NAME}={url}"]
    return Options.parse(written.dialect, words)
