"""Compare the weights with a fresh load, or for vLLM and SGLang with their digests. Exits 0 if all match."""

import argparse

from weightcache.protocol import messages as pb
from weightcache.protocol.sockets import SocketDir
from weightcache.protocol.status import shard_name
from weightcache_daemon.cli.arguments import add_socket_dir
from weightcache_daemon.cli.keeper_commands import command

NAME = "verify"
EXAMPLE = "weightcache verify --socket-dir /tmp/weightcache"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_socket_dir(parser)


def run(arguments: argparse.Namespace) -> int:
    differing = 0
    for outcome in command(SocketDir.locate(arguments.socket_dir), pb.LeaseFrame(verify=True)):
        print("\n".join(_lines(outcome)))
        differing += outcome.differing
    return int(differing > 0)


def _lines(outcome: pb.Outcome) -> list[str]:
    name, unnamed = shard_name(outcome.key), outcome.differing - len(outcome.differences)
    if not outcome.differing:
        reference = "their digests" if outcome.by_digests else "a fresh load"
        return [f"{name}: all {outcome.tensors} tensors match {reference}"]
    return [
        f"{name}: a digest differs"
        if outcome.by_digests
        else f"{name}: {outcome.differing} of {outcome.tensors} tensors differ from a fresh load",
        *(f"  {difference}" for difference in outcome.differences),
        *([f"  and {unnamed} more"] if unnamed else []),
        "The memory has been written to. The keeper is loading a new copy; restart the engines."
        if outcome.damaged
        else "The memory is as it was filled. If the checkpoint has changed, run `weightcache reload`.",
    ]
