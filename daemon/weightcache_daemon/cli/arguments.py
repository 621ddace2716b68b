"""Arguments that several commands take."""

import argparse
import os
import re

from weightcache.errors import SettingsError
from weightcache.protocol.sockets import SOCKET_DIR_VARIABLE


def seconds(text: str) -> float:
    value = float(text)
    if not value >= 0:
        raise ValueError(text)
    return value


def count(text: str) -> int:
    if not 0 < (value := int(text)) < 1 << 62:
        raise ValueError(text)
    return value


def size(text: str) -> int:
    """Bytes, written as Kubernetes does or with a B: 20Gi, 20GiB, 1.5GB."""
    if not (match := re.fullmatch(r"(\d{1,19}(?:\.\d+)?)(?:([KMGT])(i?))?B?", text, re.I | re.A)):
        raise ValueError(text)
    power = " KMGT".index((match[2] or " ").upper())
    return count(f"{float(match[1]) * (1024 if match[3] else 1000) ** power:.0f}")


def address(text: str, purpose: str) -> str:
    """gRPC would wrap a port that is too large, and take a missing one for 443."""
    host, _, port = text.rpartition(":")
    if not (host and port.isdecimal() and 0 < int(port) < 1 << 16):
        raise SettingsError(f"cannot {purpose} {text}; give HOST:PORT, with a port from 1 to 65535")
    return text


def function_name(text: str) -> str | None:
    """`MODULE:FUNCTION`, or `FILE.py:FUNCTION` with the whole path. None for anything else."""
    place, _, function = text.rpartition(":")
    if not (place and function.isidentifier()):
        return None
    return f"{os.path.abspath(place)}:{function}" if place.endswith(".py") else text


def after_dashes(words: list[str]) -> list[str]:
    """argparse leaves the `--` at the head of a remainder."""
    return words[1:] if words[:1] == ["--"] else words


def add_socket_dir(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--socket-dir", metavar="DIR", help=f"the keeper's socket folder (default: ${SOCKET_DIR_VARIABLE})"
    )
