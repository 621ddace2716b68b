"""The operator image's programs. The Helm chart starts each with the right flags."""

import argparse
import asyncio
import logging
import signal
import sys
from collections.abc import Sequence
from functools import partial
from importlib import metadata
from pathlib import Path

import uvloop
from kubernetes.utils import parse_quantity

from weightcache_operator import listeners, node_agent, uninstall
from weightcache_operator.admission import server
from weightcache_operator.controller import authority, handlers
from weightcache_operator.installation import Installation, SetupError

_COMMAND = "weightcache-operator"
_IMAGE = "--image=weightcache-operator:dev"
_RELEASE = "weightcache-system/weightcache"
_NODE_ROOT = "--node-root=/var/lib/weightcache"


def _parse(words: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog=_COMMAND,
        description=__doc__,
        epilog=f"example: {_COMMAND} controller {_IMAGE} {_NODE_ROOT}",
        formatter_class=argparse.RawDescriptionHelpFormatter,  # wrapping would break a flag at a hyphen
    )
    parser.add_argument("--version", action="version", version=f"{_COMMAND} {_version()}")
    programs = parser.add_subparsers(dest="program", required=True)

    def program(name: str, purpose: str, example: str) -> argparse.ArgumentParser:
        return programs.add_parser(
            name,
            help=purpose,
            description=purpose,
            epilog=f"example: {_COMMAND} {name} {example}",
            formatter_class=parser.formatter_class,
        )

    controller = program("controller", "reconcile WeightCaches", f"{_IMAGE} {_NODE_ROOT} --namespace=team-a")
    admission = program("webhook", "wire engine pods as they are created", f"{_IMAGE} --tls-dir=/tls")
    agent = program(
        "node-agent", "make and remove socket folders on this node", f"{_NODE_ROOT} --folder-limit=50Gi"
    )
    make_key = program(
        "make-key", "make the controller's signing key, unless it is there", f"{_RELEASE}-authority"
    )
    removal = program(
        "uninstall", "remove the folders of these node agents, if no cache is left", f"{_RELEASE}-node-agent"
    )
    for job, kind in ((make_key, "Secret"), (removal, "DaemonSet")):
        job.add_argument(
            "target", type=partial(_qualified, kind), metavar="NAMESPACE/NAME", help=f"of the {kind}"
        )
    for add in (controller.add_argument, admission.add_argument):
        add("--image", required=True, help="this image, which supplies pods with our packages")
        add(
            "--device-class",
            default=Installation.device_class,
            help="the DRA class of the GPUs (default: %(default)s)",
        )
        add(
            "--namespace", action="append", default=[], help="watch only this; can be repeated (default: all)"
        )
        add("--no-visible-devices", action="store_true", help="the runtime ignores NVIDIA_VISIBLE_DEVICES")
        add(
            "--image-volumes",
            action=argparse.BooleanOptionalAction,
            help="mount our packages in engine pods, and copy none (default: where a trial passes)",
        )
    for add in (controller.add_argument, agent.add_argument):
        add("--node-root", required=True, help="the folder on each node for socket folders")
    add = controller.add_argument
    add(
        "--lease",
        type=partial(_qualified, "Lease"),
        default="default/weightcache-controller",
        metavar="NAMESPACE/NAME",
        help="the Lease that elects a leader (default: %(default)s)",
    )
    add("--volume-owner", metavar="CLUSTERROLE", help="socket volumes are deleted with this")
    add("--no-network-policies", action="store_true", help="make none for replicas that span nodes")
    admission.add_argument("--tls-dir", type=Path, required=True, help="a folder with tls.crt and tls.key")
    admission.add_argument(
        "--port", type=_port, default=server.PORT, help="for the API server's calls (default: %(default)s)"
    )
    agent.add_argument(
        "--folder-limit",
        type=_size,
        default="20Gi",
        help="prune a cache's folder to this size (default: %(default)s)",
    )
    agent.add_argument("--selinux-label", help="give each cache's folder this label, so that pods may use it")
    return parser.parse_args(words)


def _version() -> str:
    try:
        return metadata.version("weightcache")
    except metadata.PackageNotFoundError:
        return "(run from source, so of no known version)"


def _qualified(kind: str, text: str) -> str:
    if text.count("/") != 1 or not all(text.split("/")):
        raise argparse.ArgumentTypeError(f"{text!r} names no {kind}: write NAMESPACE/NAME")
    return text


def _port(text: str) -> int:
    if not (text.isdecimal() and 0 < int(text) < 1 << 16):
        raise argparse.ArgumentTypeError(f"{text!r} is no port: write a number from 1 to 65535")
    return int(text)


def _size(text: str) -> int:
    try:
        if (size := parse_quantity(text)) > 0:
            return int(size)
    except (ValueError, ArithmeticError):
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is no size above 0: write one such as 20Gi")


def _run(arguments: argparse.Namespace) -> None:
    if arguments.program == "node-agent":
        root = Path(arguments.node_root)
        asyncio.run(node_agent.run(root, arguments.folder_limit, arguments.selinux_label))
        return
    if job := {"make-key": authority.make_key, "uninstall": uninstall.run}.get(arguments.program):
        asyncio.run(job(*arguments.target.split("/")))
        return

    installation = Installation(
        arguments.image,
        node_root=getattr(arguments, "node_root", ""),
        device_class=arguments.device_class,
        visible_devices=not arguments.no_visible_devices,
        image_volumes=arguments.image_volumes,
        volume_owner=getattr(arguments, "volume_owner", None),
        network_policies=not getattr(arguments, "no_network_policies", False),
        namespaces=tuple(arguments.namespace),
    )
    listeners.serve_metrics()
    if arguments.program == "controller":
        handlers.run(installation, arguments.lease)
    else:
        uvloop.run(server.serve(installation, arguments.tls_dir, arguments.port))


def main(words: Sequence[str] | None = None) -> None:
    arguments = _parse(words)
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    for chatty in ("kopf.objects", "kopf.activities", "aiohttp.access"):
        logging.getLogger(chatty).setLevel(logging.WARNING)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # PID 1 has no default action
    try:
        _run(arguments)
    except SetupError as error:
        sys.exit(f"{_COMMAND}: {error}")
