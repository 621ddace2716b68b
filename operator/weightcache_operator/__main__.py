"""The operator image's three programs."""

import argparse
import logging
import signal
import sys
from pathlib import Path

import kopf

from weightcache_operator import node_agent, webhook
from weightcache_operator.controller import handlers
from weightcache_operator.decisions.replicas import Installation

_LIVENESS_URL = "http://0.0.0.0:8080/healthz"


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="weightcache-operator", description=__doc__)
    programs = parser.add_subparsers(dest="program", required=True)
    controller = programs.add_parser("controller", help="reconcile WeightCaches")
    admission = programs.add_parser("webhook", help="wire engine pods as they are created")
    agent = programs.add_parser("node-agent", help="make and remove socket folders on this node")
    for program in (controller, admission):
        program.add_argument(
            "--image", required=True, help="this image, which supplies pods with our packages"
        )
    for program in (controller, agent):
        program.add_argument("--node-root", required=True, help="the folder on each node for socket folders")
    admission.add_argument("--tls-dir", type=Path, required=True, help="a folder with tls.crt and tls.key")
    return parser.parse_args()


def main() -> None:
    arguments = _parse()
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    for chatty in ("kopf.objects", "aiohttp.access"):
        logging.getLogger(chatty).setLevel(logging.WARNING)
    if arguments.program == "node-agent":
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # PID 1 has no default action
        node_agent.run(Path(arguments.node_root))
        return

    registry, settings = kopf.OperatorRegistry(), kopf.OperatorSettings()
    settings.scanning.disabled = True  # needs no right to watch CRDs and namespaces
    settings.posting.enabled = False
    settings.watching.server_timeout = 300  # a watch that died silently ends by these
    settings.watching.client_timeout = 330
    kopf.on.login(registry=registry)(kopf.login_via_client)
    if arguments.program == "controller":
        handlers.register(registry, settings, Installation(arguments.image, arguments.node_root))
    else:
        webhook.register(registry, settings, arguments.image, arguments.tls_dir)
    kopf.run(
        registry=registry,
        settings=settings,
        standalone=True,
        clusterwide=True,
        liveness_endpoint=_LIVENESS_URL,
    )


if __name__ == "__main__":
    main()
