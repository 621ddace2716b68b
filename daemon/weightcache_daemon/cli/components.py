"""The flags of `serve` that say what to load."""

import argparse
import re
from collections.abc import Callable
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

    def apply(flag: str, field: str, parse: Callable[[str, Any], Any]) -> None:
        for text in getattr(arguments, flag.replace("-", "_")):
            match = _FOR_COMPONENT.fullmatch(text)
            component, value = match.groups() if match else (DEFAULT_COMPONENT, text)
            if component not in chosen:
                raise SettingsError(f"--{flag} {text} is for a component that no --component names")
            chosen[component][field] = parse(value, chosen[component].get(field))

    apply("engine", "engine", lambda text, _: _engine(text))
    apply("engine-arg", "engine_args", lambda text, earlier: (*(earlier or ()), text))
    apply("dtype", "dtype", lambda text, _: _dtype(text))
    apply("tensor-parallel", "ranks", lambda text, _: _ranks(text))
    apply("writable", "writable", lambda text, earlier: (*(earlier or ()), text))
    apply("tier", "tier", lambda text, _: _tier(text))
    apply("name", "name", lambda text, _: text)
    apply("subfolder", "subfolder", lambda text, _: _subfolder(text))
    apply("variant", "variant", lambda text, _: text)
    for own in chosen.values():
        if own.keys() & {"subfolder", "variant"} and own.get("engine") in SERVERS:
            raise SettingsError(
                f"--engine {own['engine']} chooses its own files; drop --subfolder and --variant"
            )
        if "engine_args" in own and own.get("engine") not in SERVERS:
            raise SettingsError(f"--engine-arg needs an --engine of {', '.join(SERVERS)}")
        if own.get("tier", Tier.GPU) != Tier.GPU and own.get("engine") in SERVERS:
            raise SettingsError(f"--engine {own['engine']} needs its weights on the GPU; drop --tier")
    shared = {name: getattr(arguments, name) for name in ("device", "transport", "trust_remote_code")}
    for own in chosen.values():
        if own.get("engine") in SERVERS:
            _check_agreement(shared | own)
    return [Settings(component=name, **_settled(shared | own, nodes)) for name, own in chosen.items()]


def _check_agreement(fields: dict[str, Any]) -> None:
    """Three settings can be given in our words or in the engine's."""
    options = Options.parse(SERVERS[fields["engine"]].dialect, fields.get("engine_args", ()))
    for flag, own_flag, field, unset in (
        (TENSOR, "--tensor-parallel", "ranks", None),
        (DTYPE, DTYPE, "dtype", AUTO),
        (TRUST, TRUST, "trust_remote_code", False),
    ):
        text, own = options.get(flag), fields.get(field, unset)
        if text is not None and own != unset and (shown := str(own).lower()) != DTYPE_ALIASES.get(text, text):
            raise SettingsError(
                f"{own_flag} is {shown}, and --engine-arg gives {flag} {text}; drop one of them"
            )


def _settled(fields: dict[str, Any], nodes: int) -> dict[str, Any]:
    """The engine gets all three in its own words, and the keeper learns how many ranks this node has."""
    if not (engine := SERVERS.get(fields.get("engine", ""))):
        return fields
    options = engine.settle(Options.parse(engine.dialect, fields.get("engine_args", ())))
    options = options.completed(
        fields.get("ranks", 1), fields.get("dtype", AUTO), fields["trust_remote_code"]
    )
    return fields | {
        "engine": engine.dialect.name,
        "engine_args": tuple(options.words),
        "ranks": _ranks(str(options.ranks_on_each(nodes)), "each node"),
        "trust_remote_code": options.get(TRUST) == ON,
    }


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
