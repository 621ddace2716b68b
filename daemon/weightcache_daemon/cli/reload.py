"""Load again what has changed or was released. Attached engines keep their old copy."""

import argparse

from weightcache.protocol import messages as pb
from weightcache.protocol.sockets import SocketDir
from weightcache.protocol.status import shard_name
from weightcache_daemon.cli.arguments import add_socket_dir
from weightcache_daemon.cli.keeper_commands import command

NAME = "reload"
EXAMPLE = "weightcache reload --socket-dir /tmp/weightcache"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_socket_dir(parser)


def run(arguments: argparse.Namespace) -> int:
    for outcome in command(SocketDir.locate(arguments.socket_dir), pb.LeaseFrame(reload=True)):
        print(f"{shard_name(outcome.key)}: {'reloaded' if outcome.replaced else 'unchanged'}")
    return 0
