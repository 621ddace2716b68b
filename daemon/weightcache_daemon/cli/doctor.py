"""Map the weights as an engine would, and say what is wrong and how to mend it. Exits 1 if anything is."""

import argparse
import json
from dataclasses import asdict

from weightcache.errors import WeightCacheError
from weightcache.protocol.status import printable
from weightcache_daemon.cli.arguments import add_socket_dir
from weightcache_daemon.cli.checks.findings import Finding

NAME = "doctor"
EXAMPLE = "weightcache doctor --socket-dir /tmp/weightcache"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_socket_dir(parser)
    parser.add_argument("--component", metavar="NAME", help="try only this one (default: all)")
    parser.add_argument("--rank", type=int, metavar="RANK", help="try only this one (default: all)")
    parser.add_argument(
        "--json",
        action="store_true",
        help="print one JSON object, with healthy and findings, each of which has check, verdict, detail "
        "and remedy; later releases only add keys",
    )


def run(arguments: argparse.Namespace) -> int:
    from weightcache_daemon.cli.checks.examination import examine  # here, or every keeper would import it

    findings = []
    try:
        for finding in examine(arguments.socket_dir, arguments.component, arguments.rank):
            if finding not in findings:  # ranks share their versions
                findings.append(finding)
                if not arguments.json:
                    print(*map(printable, _as_text(finding).split("\n")), sep="\n", flush=True)
    except WeightCacheError as error:
        if arguments.json:
            print(_as_json(False, findings, error=str(error)))
        raise
    healthy = not any(finding.is_failure for finding in findings)
    if arguments.json:
        print(_as_json(healthy, findings))
    return 0 if healthy else 1


def _as_json(healthy: bool, findings: list[Finding], **more: str) -> str:
    return json.dumps({"healthy": healthy, "findings": [*map(asdict, findings)], **more}, indent=2)


def _as_text(finding: Finding) -> str:
    verdict = finding.verdict.value.upper() if finding.is_failure else finding.verdict.value
    line = f"{verdict:<9}{finding.check.value:<12}{finding.detail}"
    return f"{line}\n{'':<9}{'to mend':<12}{finding.remedy}" if finding.remedy else line
