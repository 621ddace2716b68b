"""Crash an engine and roll it out under steady requests, with and without the label."""

import argparse
import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import urllib.request
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from tools.sandbox import ROOT, CannotRunError
from tools.sandbox.cluster import WAIT_SECONDS, Cluster, until
from tools.sandbox.images import ENGINE, MODEL, OPERATOR
from tools.sandbox.progress import step
from tools.sandbox.start import throwaway_cluster
from tools.sandbox.traffic import REQUESTER, Outcome, counting, steady_requests

_WITH, _WITHOUT = "with the cache", "without it"
_SHORT, _LONG = "/generate?tokens=1", "/generate?tokens=32"
# By what happened, and to which engine.
Outcomes = dict[tuple[str, str], Outcome]


def in_cluster(cluster: Cluster, outcomes: Outcomes) -> dict[str, str]:
    """Returns each engine's answer to one prompt."""
    with step("Installing the chart"):
        cluster.install_chart()
    cluster.enforce("restricted")
    answers = {}
    for kind, (name, objects) in _examples(cluster).items():
        with step(f"Starting an engine {kind}", lambda: _states(cluster)):
            cluster.apply(*objects)
            log = _await_engine(cluster, name, kind == _WITH)
        with step(f"Killing the engine {kind}"), steady_requests(cluster, [name], _SHORT) as counted:
            pid = re.findall(r"engine (\d+) serves", log)[-1]
            cluster.execute(f"deployment/{name}", "sh", "-c", f"kill -KILL {pid}")
        outcomes["kill -9", kind] = counted[name]
        _await_engine(cluster, name, kind == _WITH)
        with (
            step(f"Rolling out the engine {kind}", lambda: _states(cluster)),
            steady_requests(cluster, [name], _SHORT) as counted,
        ):
            old = [pod["metadata"]["name"] for pod in cluster.pods(f"app={name}")]
            cluster.kubectl("rollout", "restart", f"deployment/{name}")
            cluster.wait("--for=delete", "pod", *old)
        outcomes["rollout", kind] = counted[name]
        proxy = f"/api/v1/namespaces/{cluster.namespace}/services/{name}:http/proxy"
        answers[kind] = cluster.kubectl("get", "--raw", proxy + _LONG)
        if kind == _WITH:
            print(f"\n{cluster.kubectl('get', 'weightcaches')}", end="")
        cluster.kubectl("delete", "deployment", name, "--cascade=foreground")
    return answers


def _examples(cluster: Cluster) -> dict[str, tuple[str, list[Any]]]:
    cache, deployment, service = cluster.example("standby.yaml")
    pod = deployment["spec"]["template"]["spec"]
    pod["shareProcessNamespace"] = True  # a PID 1 cannot be killed from inside its container
    pod["containers"][0]["lifecycle"] = {"preStop": {"sleep": {"seconds": 5}}}
    plain = json.loads(json.dumps([deployment, service]).replace('"smollm"', '"plain"'))
    plain[0]["spec"]["template"]["metadata"] = {"labels": {"app": "plain"}}
    (container,) = plain[0]["spec"]["template"]["spec"]["containers"]
    container["args"].append("--from-disk")
    container["securityContext"]["runAsUser"] = 65532  # who alone can read the local image's model
    return {_WITH: ("smollm", [cache, deployment, service]), _WITHOUT: ("plain", plain)}


def _await_engine(cluster: Cluster, name: str, has_standby: bool) -> str:
    """Returns its log."""
    cluster.kubectl("rollout", "status", f"deployment/{name}", f"--timeout={WAIT_SECONDS}s")

    def log() -> str:
        text = cluster.kubectl("logs", f"deployment/{name}", "-c", "engine")
        return text if text.count("is warm") >= text.count(" serves") + has_standby else ""

    return until(log, "a standby")


def _states(cluster: Cluster) -> str:
    rows = (line.split() for line in cluster.kubectl("get", "pods", "--no-headers").splitlines())
    return ", ".join(f"{name} {ready} {state}" for name, ready, state, *_ in rows)


def in_processes(outcomes: Outcomes) -> dict[str, str]:
    """With no cluster there is no rollout, and we restart the plain engine ourselves, at once."""
    cli, answers = ["-m", "weightcache_daemon"], {}
    with tempfile.TemporaryDirectory(prefix="wc") as folder, ExitStack() as stack:
        os.environ |= {"WEIGHTCACHE_SOCKET_DIR": folder, "CUDA_VISIBLE_DEVICES": ""}
        with step(f"Running `weightcache serve {MODEL}`"):
            stack.enter_context(_running(Path(folder, "keeper"), *cli, "serve", MODEL, "--device=cpu"))
            subprocess.run([sys.executable, *cli, "status", "--wait=600"], check=True)
        for kind in (_WITH, _WITHOUT):
            with socket.create_server(("127.0.0.1", 0)) as trial:
                port = trial.getsockname()[1]
            engine = [str(ROOT / "deploy/examples/engine/stream.py"), MODEL, "--warm-up"]
            engine += ["--host=127.0.0.1", f"--port={port}"]
            words = [*cli, "run", "--standby", "--", *engine] if kind == _WITH else [*engine, "--from-disk"]
            with step(f"Starting an engine {kind}, and killing it"):
                outcomes["kill -9", kind], answers[kind] = _crash(Path(folder), words, port, kind == _WITH)
    return answers


def _crash(folder: Path, words: list[str], port: int, has_standby: bool) -> tuple[Outcome, str]:
    log, counts, url = folder / "engine", folder / "counts", f"http://127.0.0.1:{port}"
    with ExitStack() as stack:
        stack.enter_context(_running(log, *words))
        (pid,) = until(lambda: re.findall(r"engine (\d+) serves", log.read_text()), "the engine")
        until(lambda: log.read_text().count("is warm") > has_standby, "a standby")
        stack.enter_context(_running(counts, str(REQUESTER), f"engine={url}{_SHORT}"))
        with counting(lambda: counts.read_text().rpartition("\n")[0].rpartition("\n")[2]) as counted:
            os.kill(int(pid), signal.SIGKILL)
            if not has_standby:
                stack.enter_context(_running(log, *words))
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url + _LONG) as reply:
            return counted["engine"], reply.read().decode()


@contextmanager
def _running(output: Path, *words: str) -> Iterator[None]:
    with output.open("w") as file, subprocess.Popen([sys.executable, *words], stdout=file) as process:
        try:
            yield
        finally:
            process.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cluster", choices=["auto", "kind", "local", "none"], default="auto")
    which = parser.parse_args().cluster
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the clean-up runs
    with ExitStack() as stack:
        cluster, outcomes = None, Outcomes()
        if which != "none":
            try:
                with step("Building images and starting a throwaway cluster"):
                    cluster = stack.enter_context(throwaway_cluster([OPERATOR, ENGINE], which))
            except CannotRunError as error:
                print(f"{error}\nUsing plain processes instead.")
        answers = in_cluster(cluster, outcomes) if cluster else in_processes(outcomes)
        print(f"\n{MODEL} on a CPU, with a standby where it has the cache:\n")
        print(f"{'':<28}{'Failed requests':<18}Longest pause")
        for (what, kind), each in sorted(outcomes.items()):
            print(f"{f'{what}, {kind}':<28}{f'{each.failed} of {each.sent}':<18}{each.longest_pause:.2f} s")
        tokens = [json.loads(line) for line in answers[_WITH].splitlines()]
        same = answers[_WITH] == answers[_WITHOUT]
        print(f"\nGenerated:     {''.join(each['text'] for each in tokens)!r}")
        print(f"Same as disk:  {'yes' if same else 'NO'}, comparing {len(tokens)} greedy tokens")
    sys.exit(not same)


if __name__ == "__main__":
    main()
