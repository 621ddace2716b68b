"""Runs the scenario inside the cluster's network namespace. `python -m tests.scale` starts it there."""

import asyncio
import resource
import sys
from pathlib import Path

from tests.scale import report
from tests.scale.api import connect
from tests.scale.keepers import Keepers
from tests.scale.limits import BenchmarkError, run_seconds, within
from tests.scale.scenario import Scenario
from tests.scale.tasks import Tasks
from tools.sandbox.cluster import SYSTEM_NAMESPACE, Cluster, CommandError


async def _run(system, figures):
    keepers = Keepers()
    try:
        async with (
            within(run_seconds(figures.caches), "the whole run"),
            connect(system.kubeconfig) as api,
            Tasks() as tasks,
        ):
            await tasks.run(Scenario(api, system, tasks, keepers, figures).run())
    finally:
        await keepers.close()


def main(kubeconfig, caches):
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))  # each keeper has several sockets
    system = Cluster(Path(kubeconfig), namespace=SYSTEM_NAMESPACE)
    figures = report.Figures(int(caches))
    try:
        asyncio.run(_run(system, figures))
    except (BenchmarkError, CommandError) as error:
        print(system.describe_trouble(), file=sys.stderr)
        return f"FAILED: {error}"
    finally:
        met = report.show(figures)
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
