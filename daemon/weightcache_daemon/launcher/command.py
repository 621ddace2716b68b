"""Turns the command that a user wrote into one that attaches."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import import_module, metadata
from pathlib import Path

from weightcache.checkpoints.checkpoint import digest_of_files, open_checkpoint
from weightcache.checkpoints.files import local_path, select
from weightcache.errors import CacheMissError, SettingsError, WeightCacheError
from weightcache.protocol import messages as pb
from weightcache.protocol.command_lines import matching
from weightcache.protocol.command_lines.dialects import DIALECTS, LOAD_FORMAT, LOADER_CONFIG, MODEL
from weightcache.protocol.command_lines.options import Options
from weightcache_daemon.errors import summary
from weightcache_daemon.native.base import Engine

_REPLACED = (MODEL, "--revision", LOAD_FORMAT, LOADER_CONFIG)
_SERVED_NAME = "--served-model-name"


@dataclass(frozen=True)
class Command:
    # Up to the engine's first argument.
    program: tuple[str, ...]
    written: Options
    # With those of a `--config` file.
    options: Options

    @classmethod
    def find(cls, words: Sequence[str]) -> "Command | None":
        for dialect in DIALECTS.values():
            if found := dialect.find(words):
                written = Options.parse(dialect, words[found[1] :])
                options = Options.parse(dialect, _from_file(written.get("--config")))
                return cls(tuple(words[: found[1]]), written, Options(dialect, options.given + written.given))
        return None

    @property
    def words(self) -> list[str]:
        return [*self.program, *self.written.words]

    def attaching(self, engine: Engine, gpus: Sequence[str], fallback: bool) -> list[str]:
        """Raises if it would miss. The daemon's settings fill in for those that it leaves out."""
        asked, dialect = self.options.get(MODEL), self.options.dialect
        if not asked:
            raise SettingsError("give the model right after `serve`, or with --model")
        _check_model(asked, self.options.get("--revision"), engine)
        for problem in (
            *matching.misses(self.options, engine.options, engine.launch.dtype or None),
            *_misplaced(self.options, engine.launch, gpus),
        ):
            raise CacheMissError(problem)
        # SGLang compares paths, so the daemon's is used where it shows the same weights.
        model = engine.model if engine.is_from_hub or _holds(engine.model, engine.launch) else asked
        inherited = engine.options.only(
            lambda flag: flag in dialect.shaping and self.options.get(flag) is None
        )
        kept = self.written.only(
            lambda flag: flag not in _REPLACED and not flag.startswith("--weight-cache-")
        )
        # What an engine takes from its model's name, and no digest covers.
        stay = [_SERVED_NAME, *[engine.TOKENIZER_FLAG] * os.path.isdir(asked)]
        return [
            *self.program,
            model if self.program[-1] == "serve" else f"{MODEL}={model}",
            *kept.words,
            *inherited.words,
            *engine.revision,
            *(f"{flag}={asked}" for flag in stay if model != asked and self.options.get(flag) is None),
            *engine.client_flags(fallback),
        ]


def _check_model(asked: str, revision: str | None, engine: Engine) -> None:
    source = engine.launch.source
    if os.path.isdir(asked):
        if not _holds(asked, engine.launch):
            raise CacheMissError(
                f"{asked} has other weights or another config than the cache's {source.names[0]}"
            )
    elif asked not in source.names:
        raise CacheMissError(f"the engine asks for {asked} and the cache holds {source.names[0]}")
    elif revision and source.revisions and revision not in source.revisions:
        raise CacheMissError(
            f"the engine asks for revision {revision} and the cache holds {source.revisions[0]}"
        )


def _holds(folder: str, launch: pb.Launch) -> bool:
    """Reads the weights only if they are other files than the daemon's."""
    try:
        files = select(local_path(folder), every_file=True)
        configs = files.companions.keys() - files.code
        if launch.source.companions not in (
            digest_of_files(files.folder, each) for each in (configs, files.companions)
        ):
            return False
        if files.weights_stamp == launch.source.stamp:
            return True
        checkpoint = open_checkpoint(files)
        return checkpoint.stored_bytes == launch.source.stored_bytes and checkpoint.digest() == launch.digest
    except WeightCacheError:
        return False


def _misplaced(options: Options, launch: pb.Launch, gpus: Sequence[str]) -> list[str]:
    problems = []
    try:
        version = metadata.version(launch.engine)
    except metadata.PackageNotFoundError:
        version = launch.version  # the engine has an environment of its own
    if version != launch.version:
        problems.append(
            f"the engine is {launch.engine} {version} and the daemon {launch.version}; use one image"
        )
    if list(gpus[: len(launch.gpus)]) != list(launch.gpus):
        problems.append(f"the weights are on {', '.join(launch.gpus)} and the engine sees {', '.join(gpus)}")
    for flag, held in (("--nnodes", launch.nodes), ("--node-rank", launch.node_rank)):
        if options.get(flag) not in (None, str(held)):
            problems.append(f"the engine has {flag} {options.get(flag)} and this node's daemon {held}")
    return problems


def _from_file(path: str | None) -> list[str]:
    if path is None:
        return []
    try:
        # Both engines depend on PyYAML.
        settings = dict(import_module("yaml").safe_load(Path(path).read_bytes()) or {})
    except Exception as error:
        raise SettingsError(f"cannot read --config {path} as a YAML mapping: {summary(error)}") from None
    return [
        f"--{name}={value if isinstance(value, str) else json.dumps(value, default=str)}"
        for name, value in settings.items()
        if value is not None
    ]
