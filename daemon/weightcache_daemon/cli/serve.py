"""Load a model and keep its weights for engines to attach to."""

import argparse
import asyncio
import contextlib
import grp
import pwd
import sys

from weightcache.engines.registry import SERVERS
from weightcache.errors import SettingsError, WeightCacheError
from weightcache.protocol.sockets import SocketDir
from weightcache.protocol.tls import PEM_VARIABLE, Identity
from weightcache_daemon.cli import components, log_to, warmup
from weightcache_daemon.cli.arguments import add_socket_dir, address, seconds
from weightcache_daemon.cli.narrator import Narrator
from weightcache_daemon.cli.progress import ProgressBar
from weightcache_daemon.keeper import lifecycle
from weightcache_daemon.keeper.options import KeeperOptions
from weightcache_daemon.keeper.servers.peers import AllowedUsers
from weightcache_daemon.settings import NodePlace, Parking

NAME = "serve"
EXAMPLE = "weightcache serve HuggingFaceTB/SmolLM2-135M-Instruct --socket-dir /tmp/weightcache"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_socket_dir(parser)
    components.add_arguments(parser)
    warmup.add_arguments(parser)
    add = parser.add_argument
    add(
        "--allow-uid", type=user, action="append", default=[], metavar="USER", help="let this user attach too"
    )
    add(
        "--allow-group",
        type=group,
        action="append",
        default=[],
        metavar="GROUP",
        help="let its members attach too",
    )
    add("--any-user", action="store_true", help="let in every user who can reach the socket folder")
    add("--no-release", action="store_true", help="keep the weights even if an engine asks to release them")
    add(
        "--parking",
        action="store_true",
        help="park the least recently used component when another needs room",
    )
    add(
        "--park-after",
        type=seconds,
        metavar="SECONDS",
        help="the same, and also park one that is idle so long",
    )
    add(
        "--status-address",
        metavar="HOST:PORT",
        help=f"serve status and seeding to those who have ${PEM_VARIABLE}; without that, only gRPC health",
    )
    add("--health-address", metavar="HOST:PORT", help="serve gRPC health to anyone")
    add("--http-address", metavar="HOST:PORT", help="serve /health and /metrics")
    add(
        "--drain-timeout",
        type=seconds,
        default=0.0,
        metavar="SECONDS",
        help="on SIGTERM or SIGINT, wait this long for attached engines to go (default: 0)",
    )
    add(
        "--linger",
        type=seconds,
        default=0.0,
        metavar="SECONDS",
        help="after a failure, answer status for this long before exiting (default: 0)",
    )
    add("--nodes", type=int, default=1, metavar="COUNT", help="with vllm or sglang: span this many keepers")
    add("--node-rank", type=int, default=0, metavar="RANK", help="which of those this is, from 0")
    add("--leader", metavar="HOST:PORT", help="the --status-address of rank 0, as every node reaches it")
    add("--failure-file", metavar="FILE", help="also write the reason for a failure to this file")


def user(text: str) -> int:
    try:
        return int(text) if text.isdecimal() else pwd.getpwnam(text).pw_uid
    except KeyError:
        raise ValueError(text) from None


def group(text: str) -> int:
    try:
        return int(text) if text.isdecimal() else grp.getgrnam(text).gr_gid
    except KeyError:
        raise ValueError(text) from None


def run(arguments: argparse.Namespace) -> int:
    log_to(sys.stdout)
    status_address = arguments.status_address and address(arguments.status_address, "listen on")
    try:
        options = _options(arguments, status_address)
        settings = components.settings_from(arguments, options.place.nodes)
        if options.place.nodes > 1 and (settings[0].engine not in SERVERS or settings[1:]):
            raise SettingsError(f"--nodes needs an --engine of {', '.join(SERVERS)}, and no --component")
        if options.place.nodes > 1:
            Identity.needed_for("--nodes")
    except WeightCacheError as error:
        if status_address and arguments.linger:
            asyncio.run(lifecycle.run_failed(error, status_address, arguments.linger))
        raise
    with contextlib.closing(ProgressBar()) as bar:
        asyncio.run(lifecycle.run(settings, options, Narrator(bar, options.folder).show))
    return 0


def _options(arguments: argparse.Namespace, status_address: str | None) -> KeeperOptions:
    folder = SocketDir.locate(arguments.socket_dir)
    return KeeperOptions(
        folder=folder,
        access=AllowedUsers(
            frozenset(arguments.allow_uid), frozenset(arguments.allow_group), arguments.any_user
        ),
        may_release=not arguments.no_release,
        status_address=status_address,
        health_address=arguments.health_address and address(arguments.health_address, "listen on"),
        http_address=arguments.http_address and address(arguments.http_address, "listen on"),
        drain_seconds=arguments.drain_timeout,
        linger_seconds=arguments.linger,
        warm_up=warmup.settings_from(arguments, folder),
        place=_place(arguments),
        parking=Parking(arguments.parking or arguments.park_after is not None, arguments.park_after),
    )


def _place(arguments: argparse.Namespace) -> NodePlace:
    if not 0 <= arguments.node_rank < arguments.nodes:
        raise SettingsError("--nodes takes a number from 1 up, and --node-rank one from 0 to just below that")
    if arguments.nodes == 1:
        return NodePlace()
    if not (arguments.leader and (arguments.status_address or arguments.node_rank)):
        raise SettingsError("--nodes needs --leader, and on rank 0 --status-address")
    return NodePlace(
        arguments.nodes, arguments.node_rank, address(arguments.leader, "meet the other nodes at")
    )
