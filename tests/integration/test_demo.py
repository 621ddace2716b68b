import os
import re
import subprocess
import sys

from tools.sandbox import ROOT


def test_with_no_cluster_the_demo_says_why_and_uses_plain_processes():
    env = {**os.environ, "PATH": "", "PYTHONPATH": str(ROOT / "deploy")}
    done = subprocess.run(
        [sys.executable, "-m", "tools.sandbox.demo"], env=env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "no kind cluster: no Docker engine answers; no local cluster: it needs" in done.stdout
    assert "Same as disk:  yes, comparing 32 greedy tokens" in done.stdout
    failed = dict(re.findall(r"kill -9, (with the cache|without it) +(\d+) of", done.stdout))
    assert int(failed["with the cache"]) <= 1 < int(failed["without it"])  # at most the one that was open
    assert "Paris" in done.stdout
