"""The operator's cost and latency with many caches, against a real control plane on this machine."""

import argparse
import os
import subprocess
import sys

from tests.scale.limits import ADDRESSES, run_seconds
from tools.sandbox import ROOT, CannotRunError, images, local


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.scale", description=__doc__)
    parser.add_argument("--caches", type=int, default=500, help="the full size (default: %(default)s)")
    caches = parser.parse_args().caches
    if not 10 <= caches <= 5000:
        parser.error("--caches must be from 10 to 5000")
    print("starting a local cluster and installing the chart", file=sys.stderr)
    try:
        with local.start([images.OPERATOR], binder_seconds=15) as cluster:
            cluster.install_chart()
            route = ("ip", "route", "add", "local", str(ADDRESSES), "dev", "lo")
            subprocess.run([*cluster.launcher, *route], check=True, timeout=10)
            return drive(cluster, caches)
    except CannotRunError as error:
        return f"no local cluster: {error}"


def drive(cluster, caches):
    """In the cluster's network, where the API server is and where the controller looks for keepers."""
    driver = (sys.executable, "-m", "tests.scale.driver", str(cluster.kubeconfig), str(caches))
    env = {"NO_PROXY": "*", "no_proxy": "*", "KUBECACHEDIR": str(cluster.kubeconfig.with_name("cache"))}
    return subprocess.run(
        [*cluster.launcher, "setpriv", "--pdeathsig=KILL", *driver],
        cwd=ROOT,
        env=os.environ | env,
        timeout=run_seconds(caches) + 60,
    ).returncode


if __name__ == "__main__":
    sys.exit(main())
