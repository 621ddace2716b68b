"""The operator image's three programs."""

import argparse
import asyncio
import logging
import signal
import sys
from pathlib import Path

import prometheus_client
from kubernetes.utils import parse_quantity

from weightcache_operator import metrics, node_agent
from weightcache_operator.controller import handlers
from weightcache_operator.installation import Installation
from weightcache_operator.webhook import server


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="weightcache-operator", description=__doc__)
    programs = parser.add_subparsers(dest="program", required=True)
    controller = programs.add_parser("controller", help="reconcile WeightCaches")
    admission = programs.add_parser("webhook", help="wire engine pods as they are created")
    agent = programs.add_parser("node-agent", help="make and remove socket folders on this node")
    for add in (controller.add_argument, admission.add_argument):
        add("--image", required=True, help="this image, which supplies pods with our packages")
        add("--device-class", default=Installation.device_class, help="the DRA class of the GPUs")
        add("--no-visible-devices", action="store_true", help="the runtime ignores NVIDIA_VISIBLE_DEVICES")
    for add in (controller.add_argument, agent.add_argument):
        add("--node-root", required=True, help="the folder on each node for socket folders")
    add = controller.add_argument
    add(
        "--lease", default="default/weightcache-controller", metavar="NAMESPACE/NAME", help="for the election"
    )
    add("--volume-owner", metavar="CLUSTERROLE", help="socket volumes are deleted with this")
    add("--namespace", action="append", default=[], help="watch only these (default: all)")
    admission.add_argument("--tls-dir", type=Path, required=True, help="a folder with tls.crt and tls.key")
    admission.add_argument(
        "--image-volumes", action="store_true", help="mount our packages in engine pods, and copy none"
    )
    agent.add_argument(
        "--folder-limit", type=parse_quantity, default="20Gi", help="prune a cache's folder to this size"
    )
    return parser.parse_args()


def main() -> None:
    arguments = _parse()
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    for chatty in ("kopf.objects", "kopf.activities", "aiohttp.access"):
        logging.getLogger(chatty).setLevel(logging.WARNING)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # PID 1 has no default action
    if arguments.program == "node-agent":
        node_agent.run(Path(arguments.node_root), int(arguments.folder_limit))
        return

    installation = Installation(
        arguments.image,
        node_root=getattr(arguments, "node_root", ""),
        device_class=arguments.device_class,
        visible_devices=not arguments.no_visible_devices,
        image_volumes=getattr(arguments, "image_volumes", False),
        volume_owner=getattr(arguments, "volume_owner", None),
        namespaces=tuple(getattr(arguments, "namespace", ())),
    )
    prometheus_client.start_http_server(metrics.PORT)
    if arguments.program == "controller":
        handlers.run(installation, arguments.lease)
    else:
        asyncio.run(server.serve(installation, arguments.tls_dir))


if __name__ == "__main__":
    main()
