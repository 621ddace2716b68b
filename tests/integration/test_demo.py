import os
import subprocess
import sys

from huggingface_hub.constants import HF_HUB_CACHE

from sandbox import ROOT


def test_with_no_cluster_the_demo_says_why_and_uses_plain_processes(tmp_path):
    env = {**os.environ, "PATH": "", "PYTHONPATH": str(ROOT / "deploy"), "XDG_CACHE_HOME": str(tmp_path)}
    env["HF_HUB_CACHE"] = HF_HUB_CACHE
    done = subprocess.run([sys.executable, "-m", "sandbox.demo"], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "kubectl is not installed" in done.stdout
    assert "Same as disk:    yes, comparing 32 greedy tokens" in done.stdout
    assert "Shared weights:  272 of 272" in done.stdout
    assert "Paris" in done.stdout
