"""Arguments that several commands take."""

import argparse

from weightcache.protocol.sockets import SOCKET_DIR_VARIABLE


def seconds(text: str) -> float:
    value = float(text)
    if not value >= 0:
        raise ValueError(text)
    return value


def add_socket_dir(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--socket-dir", metavar="DIR", help=f"the keeper's socket folder (default: ${SOCKET_DIR_VARIABLE})"
    )
