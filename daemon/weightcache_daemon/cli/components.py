"""The flags of `serve` that say what to load."""

import argparse
import re
from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import PurePosixPath
from typing import Any

from weightcache.checkpoint.files import is_within
from weightcache.engines import registry
from weightcache.engines.dialect import DTYPE, DTYPE_ALIASES, TENSOR, TRUST
from weightcache.engines.options import ON, Options
from weightcache.engines.registry import SERVERS
from weightcache.errors import SettingsError
from weightcache.memory.transports import DEVICE_KINDS
from weightcache.protocol.manifest import DEFAULT_COMPONENT
from weightcache.protocol.status import Tier
from weightcache_daemon.cli.arguments import function_name
from weightcache_daemon.settings import AUTO, CAST_DTYPES, Settings

_FOR_COMPONENT = re.compile(r"(?P<component>\w[\w-]{0,62})=(?P<value>.*)", re.ASCII | re.DOTALL)
_DTYPES = (AUTO, *CAST_DTYPES)
_MAX_RANKS = 64


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "model",
        metavar="MODEL",
        help="a folder, a .safetensors file, a hub name as [hf://]NAME[@REVISION], "
        "s3://BUCKET/PATH or gs://BUCKET/PATH",
    )
    add("--device", choices=[AUTO, "cpu", "cuda"], default=AUTO, help="auto is cuda where there is a GPU")
    add("--transport", choices=[AUTO, *DEVICE_KINDS], default=AUTO, help="auto is vmm on a GPU, else memfd")
    add("--trust-remote-code", action="store_true", help="run the Python code that comes with a model")
    add(
        "--component",
        action="append",
        default=[],
        metavar="NAME=MODEL",
        help="also keep this model, such as a draft",
    )

    group = parser.add_argument_group("for MODEL, or as COMPONENT=VALUE for another component")
    for flag, metavar, text in (
        (
            "--engine",
            "NAME",
            f"{', '.join(registry.NAMES)}, or your own as MODULE:FUNCTION or FILE.py:FUNCTION",
        ),
        ("--engine-arg", "ARG", "an argument for vLLM or SGLang, as --engine-arg=--FLAG=VALUE"),
        ("--dtype", "DTYPE", f"cast the weights: {', '.join(_DTYPES)}"),
        ("--subfolder", "PATH", "the model is in this folder of MODEL"),
        ("--variant", "NAME", "take these weights, as in model.NAME.safetensors"),
        ("--tensor-parallel", "RANKS", "shard the model over this many ranks"),
        ("--writable", "PATTERN", "give engines private copies of the tensors whose names match"),
        ("--tier", "TIER", "where it lives: gpu (the default), host, or auto to decide by measuring"),
        ("--name", "NAME", "another name for the model, which status shows and engines may ask for"),
    ):
        group.add_argument(flag, action="append", default=[], metavar=metavar, help=text)


def settings_from(arguments: argparse.Namespace, nodes: int = 1) -> list[Settings]:
    chosen: dict[str, dict[str, Any]] = {DEFAULT_COMPONENT: {"model": arguments.model}}
    for text in arguments.component:
        match = _FOR_COMPONENT.fullmatch(text)
        if not match or match["component"] in chosen:
            raise SettingsError(
                f"--component takes NAME=MODEL with a new name of letters and digits, not {text!r}"
            )
        chosen[match["component"]] = {"model": match["value"]}

    def apply(flag: str, field: str, parse: Callable[[str], Any] = str, repeats: bool = False) -> None:
        for text in getattr(arguments, flag.replace("-", "_")):
            match = _FOR_COMPONENT.fullmatch(text)
            component, value = match.groups() if match else (DEFAULT_COMPONENT, text)
            if (own := chosen.get(component)) is None:
                raise SettingsError(f"--{flag} {text} is for a component that no --component names")
            own[field] = (*own.get(field, ()), value) if repeats else parse(value)

    apply("engine", "engine", _engine)
    apply("engine-arg", "engine_args", repeats=True)
    apply("dtype", "dtype", _dtype)
    apply("tensor-parallel", "ranks", _ranks)
    apply("writable", "writable", repeats=True)
    apply("tier", "tier", _tier)
    apply("name", "name")
    apply("subfolder", "subfolder", _subfolder)
    apply("variant", "variant")
    shared = {name: getattr(arguments, name) for name in ("device", "transport", "trust_remote_code")}
    return [_settled(Settings(component=name, **shared, **own), own, nodes) for name, own in chosen.items()]


def _settled(settings: Settings, given: Collection[str], nodes: int) -> Settings:
    """A server gets our settings in its own words, and the keeper learns how many ranks this node has."""
    if not (engine := SERVERS.get(settings.engine)):
        if settings.engine_args:
            raise SettingsError(f"--engine-arg needs an --engine of {', '.join(SERVERS)}")
        return settings
    if "subfolder" in given or "variant" in given:
        raise SettingsError(
            f"--engine {settings.engine} chooses its own files; drop --subfolder and --variant"
        )
    if settings.tier != Tier.GPU:
        raise SettingsError(f"--engine {settings.engine} needs its weights on the GPU; drop --tier")
    options = Options.parse(engine.dialect, settings.engine_args)
    _check_agreement(settings, options, "ranks" in given)
    options = engine.settle(options).completed(settings.ranks, settings.dtype, settings.trust_remote_code)
    return replace(
        settings,
        engine=engine.dialect.name,
        engine_args=tuple(options.words),
        ranks=_ranks(str(options.ranks_on_each(nodes)), "each node"),
        trust_remote_code=options.get(TRUST) == ON,
    )


def _check_agreement(settings: Settings, options: Options, has_ranks: bool) -> None:
    """Three settings can be given in our words or in the engine's."""
    for flag, own_flag, own, is_given in (
        (TENSOR, "--tensor-parallel", str(settings.ranks), has_ranks),
        (DTYPE, DTYPE, settings.dtype, settings.dtype != AUTO),
        (TRUST, TRUST, ON, settings.trust_remote_code),
    ):
        if is_given and (text := options.get(flag)) is not None and own != DTYPE_ALIASES.get(text, text):
            raise SettingsError(
                f"{own_flag} is {own}, and --engine-arg gives {flag} {text}; drop one of them"
            )


def _engine(text: str) -> str:
    if not (engine := text if text in registry.NAMES else function_name(text)):
        raise SettingsError(f"--engine takes {', '.join(registry.NAMES)} or MODULE:FUNCTION, not {text!r}")
    return engine


def _dtype(text: str) -> str:
    if text not in _DTYPES:
        raise SettingsError(f"--dtype takes one of {', '.join(_DTYPES)}, not {text!r}")
    return text


def _subfolder(text: str) -> str:
    if not is_within(text):
        raise SettingsError(f"--subfolder takes a relative path within the model, not {text!r}")
    return "/".join(PurePosixPath(text).parts)


def _tier(text: str) -> str:
    if not (tier := next((each for each in Tier.ALL if each.lower() == text.lower()), None)):
        raise SettingsError(f"--tier takes gpu, host or auto, not {text!r}")
    return tier


def _ranks(text: str, flag: str = "--tensor-parallel") -> int:
    if not (text.isdecimal() and 1 <= int(text) <= _MAX_RANKS):
        raise SettingsError(f"{flag} takes a number from 1 to {_MAX_RANKS}, not {text!r}")
    return int(text)
