"""From an engine pod's deletion to its successor's first token, by phase, in a local cluster."""

import argparse
import copy
import ctypes
import json
import os
import sys
import time
import urllib.request
from contextlib import closing, suppress
from dataclasses import replace
from datetime import datetime
from itertools import accumulate, pairwise
from pathlib import Path
from statistics import median

import kubernetes

from image import packages
from tests.e2e.objects import ENGINES, holds, is_going, name_of, node_of, pod_spec, serving, uid_of
from tools.sandbox import CannotRunError, images, local
from tools.sandbox.cluster import WAIT_SECONDS

# Each ends with the moment of that name.
PHASES = {
    "created": "The successor is created",
    "ended": "The old pod ends",
    "bound": "Binding",
    "scheduled": "Scheduling",
    "started": "Until the engine's process",
    "listening": "Its imports and weights",
    "probed": "Its readiness probe",
    "ready": "The readiness gate",
    "token": "The Service, and one token",
}
OURS = ("created", "bound", "started", "ready")
PLAIN, DEFAULT, COPIED = "no cache", "default", "init container"
QUIET_SECONDS = 3
# With as much to copy as the Dockerfile gives it.
OPERATOR = replace(images.OPERATOR, layers=lambda: images.operator_layers(packages.PYTHONS))


def deleting(cluster, pod):
    """Deletes it, and yields the engine pods' changes, each with the time of its arrival."""
    settings = kubernetes.client.Configuration()
    kubernetes.config.load_kube_config(str(cluster.kubeconfig), client_configuration=settings)
    settings.proxy = None
    with kubernetes.client.ApiClient(settings) as client:
        api = kubernetes.client.CoreV1Api(client)
        watch = api.list_namespaced_pod(
            cluster.namespace,
            label_selector=ENGINES,
            watch=True,
            resource_version=pod["metadata"]["resourceVersion"],
            timeout_seconds=WAIT_SECONDS,
            _preload_content=False,
        )
        with closing(watch):
            api.delete_namespaced_pod(name_of(pod), cluster.namespace, _preload_content=False)
            for line in watch:
                yield time.time(), json.loads(line)


def moments_shown(event, old):
    pod = event["object"]
    if uid_of(pod) == uid_of(old):
        has_ended = event["type"] == "DELETED" or pod["status"]["phase"] in ("Succeeded", "Failed")
        return {"deleted": is_going(pod), "ended": has_ended}
    return {
        "created": True,
        "bound": not pod["spec"].get("schedulingGates"),
        "scheduled": node_of(pod),
        "probed": holds(pod, "ContainersReady"),
        "ready": holds(pod, "Ready"),
    }


def first_token(address):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    deadline = time.monotonic() + WAIT_SECONDS
    while time.monotonic() < deadline:
        with suppress(OSError), direct.open(f"http://{address}/generate?tokens=1", timeout=10) as reply:
            return json.loads(reply.readline())["token"]
        time.sleep(0.01)
    raise TimeoutError("the Service gave no token")


def engine_moments(cluster, pod):
    """The kubelet reports these late and in whole seconds. The nodes have this machine's clocks."""
    ticks = int(cluster.execute(name_of(pod), "cat", "/proc/1/stat").rpartition(")")[2].split()[19])
    boot = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
    log = cluster.kubectl("logs", name_of(pod), "--timestamps").splitlines()
    (stamp,) = (line.split()[0] for line in log if "serves on port" in line)
    return {
        "started": boot + ticks / os.sysconf("SC_CLK_TCK"),
        "listening": datetime.fromisoformat(stamp).timestamp(),
    }


def replace_once(cluster, address):
    (old,), moments = serving(cluster), {}
    time.sleep(QUIET_SECONDS)
    with closing(deleting(cluster, old)) as events:
        while "ready" not in moments:
            now, event = next(events)
            moments = {name: now for name, shown in moments_shown(event, old).items() if shown} | moments
    token = first_token(address)
    moments["token"] = time.time()
    moments |= engine_moments(cluster, event["object"])
    # A phase that ended within an earlier one took no time of its own.
    ends = accumulate((moments[name] for name in ("deleted", *PHASES)), max)
    return token, {name: end - start for name, (start, end) in zip(PHASES, pairwise(ends), strict=True)}


def without_cache(deployment):
    """Its host port makes it wait for the old pod, as a GPU would."""
    deployment = copy.deepcopy(deployment)
    del deployment["spec"]["template"]["metadata"]["labels"]["weightcache.io/cache"]
    pod_spec(deployment)["nodeSelector"] = {"kubernetes.io/hostname": "node1"}
    (engine,) = pod_spec(deployment)["containers"]
    engine["args"] = [images.MODEL, "--from-disk"]
    engine["ports"][0]["hostPort"] = 8000
    engine["securityContext"]["runAsUser"] = 65532  # who alone can read the image's model
    return deployment


def measure(cluster, runs, samples):
    system = cluster.install_chart()
    cache, deployment, service = cluster.example("standby.yaml")
    cache["spec"]["enginesPerReplica"] = 1  # as with a GPU
    del deployment["spec"]["template"]["metadata"]["annotations"]
    pod_spec(deployment)["containers"][0]["args"] = [images.MODEL]
    cluster.apply(cache, service)
    cluster.wait("--for=condition=Ready", "weightcache/smollm")
    address, tokens = cluster.get("service", "smollm")["spec"]["clusterIP"], set()
    for kind, engine in {PLAIN: without_cache(deployment), DEFAULT: deployment, COPIED: deployment}.items():
        if kind == COPIED:  # as on a cluster with no image volumes
            system.release("imageVolumes=false")
        if kind != PLAIN:
            cluster.enforce("restricted")
        cluster.apply(engine)
        for _ in range(runs):
            token, phases = replace_once(cluster, address)
            tokens.add(token)
            assert len(tokens) == 1, "the engines disagree"
            samples.setdefault(kind, []).append(phases)
        cluster.kubectl("delete", "deployment", "smollm", "--cascade=foreground")


def ours(samples, kind):
    def middle(of, phase):
        return median(each[phase] for each in samples[of])

    return sum(max(0, middle(kind, phase) - middle(PLAIN, phase)) for phase in OURS)


def show(samples, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"cores": len(os.sched_getaffinity(0)), "samples": samples}, indent=2))

    def row(label, values):
        print(f"{label:<30}" + "".join(f"{value:>16.2f}" for value in values))

    print(f"{'Median seconds':<30}" + "".join(f"{kind:>16}" for kind in samples))
    for name, label in PHASES.items():
        row(label, (median(each[name] for each in runs) for runs in samples.values()))
    for label, pick in {"In all": median, "  least": min, "  most": max}.items():
        row(label, (pick(sum(each.values()) for each in runs) for runs in samples.values()))
    row("Ours", (ours(samples, kind) for kind in samples))


def enter_network(cluster):
    with open(f"/proc/{cluster.host_pid}/ns/net") as namespace:
        if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), 0):
            raise OSError(ctypes.get_errno(), "cannot enter the cluster's network")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=7)
    parser.add_argument("--json", type=Path, default=Path("build/bench-replacement.json"))
    arguments, samples = parser.parse_args(), {}
    try:
        with local.start([OPERATOR, images.ENGINE], image_volumes=True) as cluster:
            enter_network(cluster)
            try:
                measure(cluster, arguments.runs, samples)
            except Exception:
                print(cluster.describe_trouble(), file=sys.stderr)
                raise
            finally:
                show(samples, arguments.json)
    except CannotRunError as error:
        return f"no local cluster: {error}"
    seconds = ours(samples, DEFAULT)
    print("met:   " if seconds < 1 else "MISSED:", f"by default ours take {seconds:.2f} s (target: under 1)")
    return seconds >= 1


if __name__ == "__main__":
    sys.exit(main())
