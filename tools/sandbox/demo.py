"""Cache a model, replace its engine, and compare the successor with a load from disk."""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import urllib.request
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from tools.sandbox import ROOT, CannotRunError
from tools.sandbox.cluster import Cluster
from tools.sandbox.images import ENGINE, MODEL, OPERATOR
from tools.sandbox.start import throwaway_cluster


def say(step: str) -> None:
    print(f"\n==> {step}", flush=True)


def in_cluster(cluster: Cluster) -> tuple[Any, Any]:
    """The answers of the second engine and of a load from disk."""
    say("Installing the chart")
    cluster.install_chart()
    say("Applying deploy/examples/smollm.yaml in a namespace that enforces Pod Security `restricted`")
    cluster.enforce("restricted")
    cluster.apply(*cluster.example("smollm.yaml"))
    cluster.wait("--for=condition=Ready", "weightcache/smollm")
    first = cluster.ready_pod("app=smollm")["metadata"]["name"]
    print(cluster.kubectl("get", "weightcaches"))
    for each in cluster.get("weightcache", "smollm")["status"]["conditions"]:
        print(f"{each['type']:<19}{each['status']:<7}{each['reason']}: {each['message']}")
    say(f"Deleting the engine pod {first}")
    cluster.kubectl("delete", "pod", first)
    cluster.ready_pod("app=smollm")
    print(cluster.kubectl("get", "pods"), end="")
    attached = cluster.generate("smollm")
    say("Loading the model from disk, to compare")
    return attached, json.loads(cluster.execute("smollm-daemon-0", *ENGINE.entrypoint, MODEL, "--baseline"))


def in_processes() -> tuple[Any, Any]:
    cli = [sys.executable, "-m", "weightcache_daemon"]
    engine = [sys.executable, str(ROOT / "deploy/examples/engine/serve.py"), MODEL]
    with tempfile.TemporaryDirectory(prefix="wc") as folder:
        os.environ["WEIGHTCACHE_SOCKET_DIR"] = folder
        say(f"Running `weightcache serve {MODEL}`")
        # In host memory, as in the example, so that the load from disk computes on the same device.
        with _running([*cli, "serve", MODEL, "--device=cpu"]):
            subprocess.run([*cli, "status", "--wait=600"], check=True)
            for step in ("Starting an engine", "Replacing the engine"):
                say(step)
                with _running([*engine, "--host=127.0.0.1", "--port=0"], stdout=subprocess.PIPE) as process:
                    attached = _ask(process)
    say("Loading the model from disk, to compare")
    return attached, json.loads(subprocess.check_output([*engine, "--baseline"]))


@contextmanager
def _running(command: list[str], stdout: int | None = None) -> Iterator[subprocess.Popen[str]]:
    with subprocess.Popen(command, stdout=stdout, text=True) as process:
        try:
            yield process
        finally:
            process.terminate()


def _ask(engine: subprocess.Popen[str]) -> Any:
    line = engine.stdout.readline() if engine.stdout else ""
    if not line:
        sys.exit("the engine did not start")
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"http://127.0.0.1:{line.split()[-1]}/generate") as reply:
        return json.load(reply)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cluster", choices=["auto", "kind", "local", "none"], default="auto")
    which = parser.parse_args().cluster
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the clean-up runs
    with ExitStack() as stack:
        cluster = None
        if which != "none":
            say("Building images and starting a throwaway cluster")
            try:
                cluster = stack.enter_context(throwaway_cluster([OPERATOR, ENGINE], which))
            except CannotRunError as error:
                print(f"{error}\nUsing plain processes instead.")
        attached, disk = in_cluster(cluster) if cluster else in_processes()
        same = attached["tokens"] == disk["tokens"]
        say("Result")
        print(f"Generated:       {attached['text']!r}")
        print(f"Same as disk:    {'yes' if same else 'NO'}, comparing {len(disk['tokens'])} greedy tokens")
        print(f"Shared weights:  {attached['shared_weights']} of {attached['weights']}")
        print(f"Load from disk:  {disk['load_seconds']:.3f} s")
        print(f"Attach:          {attached['load_seconds']:.3f} s")
        print(
            "Both times include making the model object. A model this small, on a CPU, loads quickly anyway."
        )
        say("Cleaning up")
    sys.exit(not same)


if __name__ == "__main__":
    main()
