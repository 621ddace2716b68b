"""The flags of `serve` that say what to load."""

import argparse
import re
from collections.abc import Callable
from typing import Any

from weightcache.errors import SettingsError
from weightcache.protocol.manifest import DEFAULT_COMPONENT
from weightcache.transports import DEVICE_KINDS
from weightcache_daemon import engines
from weightcache_daemon.cli.arguments import function_name
from weightcache_daemon.settings import AUTO, Settings

_FOR_COMPONENT = re.compile(r"(?P<component>\w[\w-]{0,62})=(?P<value>.*)", re.ASCII | re.DOTALL)
_DTYPES = (AUTO, "bfloat16", "float16", "float32", "float64")
_MAX_RANKS = 64


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "model",
        metavar="MODEL",
        help="a folder, a .safetensors file, or a hub name as [hf://]NAME[@REVISION]",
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
            "auto, safetensors, transformers, or your own as MODULE:FUNCTION or FILE.py:FUNCTION",
        ),
        ("--engine-arg", "ARG", "an argument for vLLM or SGLang, as --engine-arg=--FLAG=VALUE"),
        ("--dtype", "DTYPE", f"cast the weights: {', '.join(_DTYPES)}"),
        ("--tensor-parallel", "RANKS", "shard the model over this many ranks"),
        ("--writable", "PATTERN", "give engines private copies of the tensors whose names match"),
        ("--name", "NAME", "another name for the model, which status shows and engines may ask for"),
    ):
        group.add_argument(flag, action="append", default=[], metavar=metavar, help=text)


def settings_from(arguments: argparse.Namespace) -> list[Settings]:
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
    apply("name", "name", lambda text, _: text)
    shared = {name: getattr(arguments, name) for name in ("device", "transport", "trust_remote_code")}
    return [Settings(component=component, **shared, **own) for component, own in chosen.items()]


def _engine(text: str) -> str:
    if not (engine := text if text in (AUTO, *engines.NAMES) else function_name(text)):
        raise SettingsError(
            f"--engine takes auto, {', '.join(engines.NAMES)} or MODULE:FUNCTION, not {text!r}"
        )
    return engine


def _dtype(text: str) -> str:
    if text not in _DTYPES:
        raise SettingsError(f"--dtype takes one of {', '.join(_DTYPES)}, not {text!r}")
    return text


def _ranks(text: str) -> int:
    if not (text.isdecimal() and 1 <= int(text) <= _MAX_RANKS):
        raise SettingsError(f"--tensor-parallel takes a number from 1 to {_MAX_RANKS}, not {text!r}")
    return int(text)
