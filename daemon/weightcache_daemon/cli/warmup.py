"""The flags of `serve` for the stages after the fill."""

import argparse
import os
from pathlib import Path

from weightcache.errors import SettingsError
from weightcache.protocol.sockets import (
    CACHE_DIR_VARIABLE,
    SEED_FROM_VARIABLE,
    SocketDir,
)
from weightcache.protocol.tls import PEM_VARIABLE, Identity
from weightcache.tuning.caches import OFF, CacheDir
from weightcache_daemon.builder.warmup import sharing
from weightcache_daemon.cli.arguments import address, count, function_name, seconds, size
from weightcache_daemon.settings import Autotune, WarmUp

_MOST_TOKENS = 1 << 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("tuning and warm-up").add_argument
    add(
        "--autotune",
        type=str.lower,
        choices=[Autotune.AUTO, Autotune.REQUIRED, Autotune.OFF],
        default=Autotune.AUTO,
        help="tune FlashInfer's kernels; auto goes on untuned where it cannot, and required fails",
    )
    add(
        "--max-tokens",
        type=int,
        default=WarmUp.max_tokens,
        metavar="COUNT",
        help="the most tokens that engines put through the model at once (default: %(default)s)",
    )
    add("--warmup", metavar="FUNCTION", help="call MODULE:FUNCTION or FILE.py:FUNCTION on each shard")
    add(
        "--warmup-timeout",
        type=seconds,
        default=WarmUp.timeout,
        metavar="SECONDS",
        help="for a shard's tuning, again for the function and for the clean-up (default: %(default)g)",
    )
    add(
        "--cache-dir",
        metavar="DIR",
        help="for tuning tables and compile caches; keepers of different users need different folders "
        f"(default: ${CACHE_DIR_VARIABLE} or ~/.cache/weightcache)",
    )
    add(
        "--seed-from",
        action="append",
        default=[],
        metavar="HOST:PORT",
        help="another keeper's --status-address, to take tuning tables of up to 16 MiB from, and for vLLM "
        f"and SGLang up to 1 GiB of compiled code; needs ${PEM_VARIABLE} "
        f"(default: ${SEED_FROM_VARIABLE}, with commas between)",
    )

    add = parser.add_argument_group("placing the components whose tier is auto").add_argument
    add(
        "--workload",
        type=count,
        metavar="SIZE",
        help="the largest size that engines run, in the warm-up function's unit, such as tokens or pixels",
    )
    add("--probe-size", type=count, metavar="SIZE", help="the size to warm up with (default: the workload)")
    add("--no-promotion", action="store_true", help="measure nothing, and leave auto components on the host")
    add(
        "--gpu-memory",
        type=size,
        metavar="BYTES",
        help="the most that the weights and an engine may take on each GPU, such as 20GiB (default: all)",
    )


def settings_from(arguments: argparse.Namespace, sockets: SocketDir) -> WarmUp:
    if not 1 <= arguments.max_tokens <= _MOST_TOKENS:
        raise SettingsError(
            f"--max-tokens takes a number from 1 to {_MOST_TOKENS}, not {arguments.max_tokens}"
        )
    if not arguments.warmup_timeout:
        raise SettingsError("--warmup-timeout takes more than 0 seconds; give inf for no limit")
    function = arguments.warmup and function_name(arguments.warmup)
    if arguments.warmup is not None and not function:
        raise SettingsError(f"--warmup takes MODULE:FUNCTION or FILE.py:FUNCTION, not {arguments.warmup!r}")
    if arguments.seed_from:
        Identity.needed_for("--seed-from")
    peers = arguments.seed_from or os.environ.get(SEED_FROM_VARIABLE, "").replace(",", " ").split()
    return WarmUp(
        autotune=arguments.autotune,
        max_tokens=arguments.max_tokens,
        function=function,
        timeout=arguments.warmup_timeout,
        seed_from=tuple(address(peer, "seed from") for peer in peers),
        workload=arguments.workload,
        probe_size=arguments.probe_size,
        may_promote=not arguments.no_promotion,
        gpu_bytes=arguments.gpu_memory,
        cache_dir=str(_cache_dir(arguments.cache_dir, sockets)),
    )


def _cache_dir(given: str | None, sockets: SocketDir) -> Path:
    """A home that is unknown or read-only must not stop a keeper that was asked for no folder."""
    if given == OFF:
        raise SettingsError("a keeper needs a cache folder; to tune nothing, pass --autotune off")
    ambient = os.environ.get(CACHE_DIR_VARIABLE)
    given = given or (ambient if ambient != OFF else None)
    usual = os.path.expanduser(os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "weightcache"))
    for choice in [given] if given else filter(os.path.isabs, [usual, str(sockets.path / "caches")]):
        path = Path(os.path.abspath(os.path.expanduser(choice)))
        try:
            sharing.create(CacheDir(path))
            return path
        except OSError as error:
            cause = error.strerror
    raise SettingsError(f"cannot use {path} as the cache folder: {cause}; choose a writable one")
