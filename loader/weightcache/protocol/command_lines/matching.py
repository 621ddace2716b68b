"""Whether an engine's arguments would hit the cache. A value with a `$` is not known yet, and passes."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from weightcache.protocol.command_lines.dialects import (
    DATA,
    DTYPE,
    DTYPE_ALIASES,
    LOAD_FORMAT,
    MEDIA,
    OFF,
    VLLM,
)
from weightcache.protocol.command_lines.options import Options, json_or_text

_READS_SAFETENSORS = ("auto", "safetensors", "ipc_cache", "weightcache")
_SHARE, _LARGEST_SHARE = "--gpu-memory-utilization", 0.5


def is_known(value: str) -> bool:
    return "$" not in value and "`" not in value


def unsupported(options: Options) -> Iterator[str]:
    """Of a daemon's arguments or an engine's."""
    title = options.dialect.title
    for flag, (why, harmless) in options.dialect.unsupported.items():
        if (value := options.get(flag)) is not None and is_known(value) and value not in harmless:
            yield f"{title}'s weight cache does not support {flag}, as {why}"


def why_no_standby(options: Options) -> str | None:
    """Its resolved settings can show more."""
    if options.dialect is not VLLM:
        return f"{options.dialect.title} has no standby"
    for flag in (DATA, "--api-server-count", "--nnodes", "--headless", "--grpc-port"):
        if (value := options.get(flag)) not in (None, "1", OFF) and is_known(value or ""):
            return f"vLLM has no standby with {flag}"
    share = options.get(_SHARE) or ("$" if options.get("--config") else "1")
    with suppress(ValueError):  # it is not known yet, or vLLM will refuse it
        if float(share) > _LARGEST_SHARE:
            return f"vLLM's standby has a KV cache of its own, so it needs {_SHARE} {_LARGEST_SHARE} or less"
    return None


def misses(engine: Options, cache: Options, dtype: str | None) -> Iterator[str]:
    """`dtype` is what the model's own comes to, if that is known. Silence is agreement."""
    for flag, default in engine.dialect.shaping.items():
        asked, held = engine.get(flag), cache.get(flag) or default
        if asked is None:
            continue
        asked = asked or default
        pair = [_meaning(flag, each, dtype) for each in (asked, held)]
        if is_known(asked) and None not in pair and pair[0] != pair[1]:
            yield f"the engine has {flag} {asked or 'unset'} and the cache {pair[1] or 'has it unset'}"
    if is_known(loader := engine.get(LOAD_FORMAT) or "auto") and loader not in _READS_SAFETENSORS:
        yield f"--load-format {loader} would go past the cache; give it to the daemon instead"


def _meaning(flag: str, value: str, dtype: str | None) -> Any:
    if flag == DTYPE:
        return dtype if value == "auto" else DTYPE_ALIASES.get(value, value)
    parsed = json_or_text(value) if value.startswith("{") else value
    if flag == MEDIA and isinstance(parsed, dict):  # only a limit of 0 leaves weights out
        counts = {
            kind: each.get("count") if isinstance(each, dict) else each for kind, each in parsed.items()
        }
        return {kind.removesuffix(".count"): 0 for kind, count in counts.items() if count == 0}
    return parsed
