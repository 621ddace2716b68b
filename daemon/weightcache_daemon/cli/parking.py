"""The commands `park` and `wake`."""

import argparse

from weightcache.protocol import messages as pb
from weightcache.protocol.sockets import SocketDir
from weightcache.protocol.status import describe_moves, printable, shard_name
from weightcache_daemon.cli.arguments import add_socket_dir
from weightcache_daemon.cli.keeper_commands import command


class _Command:
    def __init__(self, name: str, text: str, example: str, done: str) -> None:
        self.NAME, self.__doc__, self.EXAMPLE, self.done = name, text, example, done

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument(
            "components", nargs="*", metavar="COMPONENT", help="(default: all that use a GPU)"
        )
        add_socket_dir(parser)

    def run(self, arguments: argparse.Namespace) -> int:
        chosen = pb.Components(names=map(printable, arguments.components))
        frame = pb.LeaseFrame(park=chosen) if self is PARK else pb.LeaseFrame(wake=chosen)
        for outcome in command(SocketDir.locate(arguments.socket_dir), frame):
            how = f"now {self.done}: {describe_moves([outcome.move])}"
            print(f"{shard_name(outcome.key)}: {how if outcome.HasField('move') else f'already {self.done}'}")
        return 0


PARK = _Command(
    "park",
    "Move components that no engine uses to host memory, and free their GPU memory. An attach wakes them.",
    "weightcache park draft --socket-dir /tmp/weightcache",
    "parked",
)
WAKE = _Command(
    "wake",
    "Move parked components back to their GPUs, ahead of an attach.",
    "weightcache wake --socket-dir /tmp/weightcache",
    "awake",
)
