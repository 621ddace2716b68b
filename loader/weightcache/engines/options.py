"""An engine's arguments, however they were spelt."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from weightcache.engines.dialect import DATA, DTYPE, MODEL, OFF, PIPELINE, TENSOR, TRUST, Dialect
from weightcache.errors import SettingsError

ON = "true"
_FLAG = re.compile(r"--?[A-Za-z]")


@dataclass(frozen=True)
class Option:
    flag: str
    # What follows a dot, with which vLLM sets one key of a JSON value.
    key: str
    values: tuple[str, ...]
    # As they were written.
    words: tuple[str, ...]


@dataclass(frozen=True)
class Options:
    dialect: Dialect
    given: tuple[Option, ...]

    @classmethod
    def parse(cls, dialect: Dialect, words: Iterable[str]) -> Options:
        """Knows no flag's arity: whatever comes before the next flag is this one's."""
        groups: list[list[str]] = []
        for word in words:
            if _FLAG.match(word) or not groups:
                groups.append([])
            groups[-1].append(word)
        return cls(dialect, tuple(_option(dialect, group) for group in groups))

    @property
    def words(self) -> list[str]:
        return [word for option in self.given for word in option.words]

    def get(self, flag: str) -> str | None:
        """The last value wins, as in the engines. Keys given one by one come back as one JSON object."""
        found = [option for option in self.given if option.flag == flag]
        if keyed := {each.key: json_or_text(" ".join(each.values)) for each in found if each.key}:
            return json.dumps(keyed)
        return " ".join(found[-1].values) if found else None

    def mapping(self, flag: str) -> dict[str, Any]:
        value = json_or_text(self.get(flag) or "")
        return value if isinstance(value, dict) else {}

    def size(self, flag: str) -> int:
        text = self.get(flag) or "1"
        if not (text.isdecimal() and int(text)):
            raise SettingsError(f"{flag} takes a number from 1 up, not {text!r}")
        return int(text)

    @property
    def ranks(self) -> int:
        return self.size(TENSOR) * self.size(PIPELINE) * self.size(DATA)

    def ranks_on_each(self, nodes: int) -> int:
        if self.ranks % nodes:
            raise SettingsError(
                f"{self.ranks} ranks cannot be shared evenly by {nodes} nodes; "
                "change --nodes or the parallel sizes"
            )
        return self.ranks // nodes

    def deciding_weights(self) -> dict[str, str | None]:
        """The values of the flags that shape the weights, or add a draft model's."""
        drafts = (each.flag for each in self.given if each.flag.startswith("--speculative"))
        return {flag: self.get(flag) for flag in (*self.dialect.shaping, *drafts)}

    def unsupported(self) -> Iterator[str]:
        for flag, (why, harmless) in self.dialect.unsupported.items():
            if (value := self.get(flag)) is not None and is_known(value) and value not in harmless:
                yield f"{self.dialect.title}'s weight cache does not support {flag}, as {why}"

    def completed(self, ranks: int, dtype: str, trusts_code: bool) -> Options:
        """With the settings that were given in the keeper's words alone."""
        implied = {
            TENSOR: ranks > 1 and f"{TENSOR}={ranks}",
            DTYPE: dtype != "auto" and f"{DTYPE}={dtype}",
            TRUST: trusts_code and TRUST,
        }
        return self.plus(*(word for flag, word in implied.items() if word and self.get(flag) is None))

    def only(self, wanted: Callable[[str], bool]) -> Options:
        return Options(self.dialect, tuple(option for option in self.given if wanted(option.flag)))

    def plus(self, *words: str) -> Options:
        return Options(self.dialect, (*self.given, *Options.parse(self.dialect, words).given))


def is_known(value: str) -> bool:
    """A shell or the kubelet may have yet to fill it in."""
    return "$" not in value and "`" not in value


def json_or_text(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def _option(dialect: Dialect, words: list[str]) -> Option:
    if not _FLAG.match(words[0]):
        return Option(MODEL, "", tuple(words), tuple(words))
    name, has_value, value = words[0].partition("=")
    flag, _, key = name.partition(".")
    flag = flag.replace("_", "-")
    values = (*[value] * bool(has_value), *words[1:])
    if not values:
        flag, values = _switch(dialect, flag)
    return Option(dialect.aliases.get(flag, flag), key, values, tuple(words))


def _switch(dialect: Dialect, flag: str) -> tuple[str, tuple[str]]:
    if flag.startswith("--no-"):
        return flag.replace("--no-", "--", 1), (OFF,)
    if dialect.has_disable_flags and flag.startswith("--disable-"):
        return flag.replace("--disable-", "--enable-", 1), (OFF,)
    return flag, (ON,)
