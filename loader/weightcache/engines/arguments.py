"""What every engine's arguments need, to build a cache or to attach to one."""

from __future__ import annotations

import os
from collections.abc import Collection, Sequence

from weightcache.engines.base import BuilderStart, Recipe
from weightcache.engines.dialect import LOAD_FORMAT, MODEL, Dialect
from weightcache.engines.options import Options
from weightcache.errors import SettingsError
from weightcache.protocol import messages as pb
from weightcache.protocol.fingerprint import COMMIT

FORMAT = "weightcache"
RENDEZVOUS_PORT = 7483
PROMPTS = [[10 + (7 * place + length) % 80 for place in range(length)] for length in (1, 3, 8, 17, 24)]
ON_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
_TOKENIZER_FILES = ("tokenizer", "tekken", "vocab", "spiece")
_CHOSEN_BY_KEEPER = (MODEL, "--revision", "--config", "--nnodes", "--node-rank")


def check_for_builder(given: Options, reserved: Collection[str], disk_formats: Collection[str]) -> None:
    """Other formats read no weights, or none that the checkpoint's digest covers."""
    for option in given.given:
        if option.flag in (*_CHOSEN_BY_KEEPER, *reserved):
            raise SettingsError(f"the keeper chooses {option.flag} itself; remove {option.words[0]}")
    if (disk := given.get(LOAD_FORMAT) or "auto") not in disk_formats:
        raise SettingsError(f"{LOAD_FORMAT} {disk} cannot fill a cache; use {', '.join(disk_formats)}")
    for problem in given.unsupported():
        raise SettingsError(problem)


def from_cache(resolved: Options, manifest: pb.Manifest, fallback: bool) -> list[str]:
    """What shapes the weights, and the engine leaves out."""
    recipe, source = Recipe.of(manifest), manifest.fingerprint.source
    cached = Options.parse(resolved.dialect, recipe.arguments if recipe else ())
    is_named = resolved.get(MODEL) in source.names
    # A fallback must not load another model with this one's flags.
    shaping = () if fallback and not is_named else resolved.dialect.shaping
    inherited = cached.only(lambda flag: flag in shaping and resolved.get(flag) is None)
    return [*inherited.words, *([f"--revision={source.revisions[-1]}"] if pins(resolved, source) else [])]


def pins(resolved: Options, source: pb.Source) -> bool:
    """A branch may have moved on, and the config and the tokenizer must be those of these weights."""
    return resolved.get(MODEL) in source.names and (resolved.get("--revision") or "main") in source.revisions


def branch_of(revision: str | None) -> str:
    """What the model's revision can mean in another repository, which has other commits."""
    return revision if revision and not COMMIT.fullmatch(revision) else "main"


def has_tokenizer(start: BuilderStart) -> bool:
    """A hub model's may not have been fetched yet."""
    return bool(start.recipe.revision) or any(
        path.name.startswith(_TOKENIZER_FILES) for path in start.folder.iterdir()
    )


def check_unwrapped(program: Sequence[str], dialect: Dialect) -> None:
    if os.path.basename(program[0]) != dialect.name and program[1:-1] != ("-m",):
        raise SettingsError(
            f"`run` forks {dialect.title} from its own Python, so put nothing before `{dialect.name} serve`"
        )
