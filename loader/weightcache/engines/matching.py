"""Whether an engine's arguments would hit the cache. A value with a `$` is not known yet, and passes."""

from collections.abc import Iterator
from typing import Any

from weightcache.engines.dialect import DTYPE, DTYPE_ALIASES, LOAD_FORMAT, Dialect
from weightcache.engines.options import Options, json_or_text

_READS_SAFETENSORS = ("auto", "safetensors", "ipc_cache", "weightcache")


def is_known(value: str) -> bool:
    return "$" not in value and "`" not in value


def unsupported(options: Options) -> Iterator[str]:
    """Of a daemon's arguments or an engine's."""
    title = options.dialect.title
    for flag, (why, harmless) in options.dialect.unsupported.items():
        if (value := options.get(flag)) is not None and is_known(value) and value not in harmless:
            yield f"{title}'s weight cache does not support {flag}, as {why}"


def misses(engine: Options, cache: Options, dtype: str | None) -> Iterator[str]:
    """`dtype` is what the model's own comes to, if that is known. Silence is agreement."""
    for flag, default in engine.dialect.shaping.items():
        asked, held = engine.get(flag), cache.get(flag) or default
        if asked is None:
            continue
        asked = asked or default
        pair = [_meaning(engine.dialect, flag, each, dtype) for each in (asked, held)]
        if is_known(asked) and None not in pair and pair[0] != pair[1]:
            yield f"the engine has {flag} {asked or 'unset'} and the cache {pair[1] or 'has it unset'}"
    if is_known(loader := engine.get(LOAD_FORMAT) or "auto") and loader not in _READS_SAFETENSORS:
        yield f"--load-format {loader} would go past the cache; give it to the daemon instead"


def _meaning(dialect: Dialect, flag: str, value: str, dtype: str | None) -> Any:
    if flag == DTYPE:
        return dtype if value == "auto" else DTYPE_ALIASES.get(value, value)
    parsed = json_or_text(value) if value.startswith("{") else value
    return dialect.essences[flag](parsed) if flag in dialect.essences else parsed
