"""The engine's command, as a user wrote it."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

from weightcache.engines.base import ServerEngine
from weightcache.engines.options import Options
from weightcache.engines.registry import SERVERS
from weightcache.errors import SettingsError, summary


@dataclass(frozen=True)
class Command:
    engine: ServerEngine
    # Up to the engine's first argument.
    program: tuple[str, ...]
    written: Options
    # With those of a `--config` file.
    options: Options

    @property
    def subcommand(self) -> list[str]:
        """What a module that stands for the program needs before the engine's arguments."""
        return ["serve"] if self.program[-1] == "serve" else []

    @classmethod
    def find(cls, words: Sequence[str]) -> "Command | None":
        for engine in SERVERS.values():
            dialect = engine.dialect
            if found := dialect.find(words):
                written = Options.parse(dialect, words[found[1] :])
                options = Options.parse(dialect, _from_file(written.get("--config")))
                return cls(
                    engine, tuple(words[: found[1]]), written, Options(dialect, options.given + written.given)
                )
        return None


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
