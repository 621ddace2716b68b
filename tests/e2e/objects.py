"""Kubernetes objects for the tests, and waits on them."""

import json
import os
import re
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest

from tests.e2e.images import STAND_IN_GPU
from tools.sandbox.cluster import WAIT_SECONDS, condition, until

GATE = "weightcache.io/ready"
IDLE = ["python3", "-c", "import signal; signal.signal(signal.SIGTERM, lambda *_: exit()); signal.pause()"]
ENGINES = "app=smollm"
DAEMONS = "weightcache.io/role=daemon"
CONTROLLERS = "app.kubernetes.io/component=controller"
HELPERS = "weightcache-test-helpers"
# Of a test, for the report if it fails.
NAMESPACES = pytest.StashKey()
ATTACH = "import weightcache; print(weightcache.attach().tensors['weight'].tolist())"


def program(name):
    """A command that runs one of the tests' own programs in a pod."""
    return ["python3", "-c", (Path(__file__).parent / "programs" / name).read_text()]


def idle_example(cluster, name="smollm.yaml", **spec):
    """An example's cache and Deployment, with an engine that is up at once and loads nothing."""
    cache, deployment, *_ = cluster.example(name)
    cache["spec"] |= spec
    container = deployment["spec"]["template"]["spec"]["containers"][0]
    container |= {"command": IDLE, "args": []}
    del container["readinessProbe"]
    return cache, deployment


def tiny_example(cluster, engines=1, **spec):
    """With a model of four bytes."""
    spec = {"model": "pvc://models/a.safetensors", "engine": as_stored(cluster, STAND_IN_GPU), **spec}
    cache, deployment = idle_example(cluster, **spec)
    deployment["spec"]["replicas"] = engines
    return cache, deployment


def following(cache, workload, model="/models/a.safetensors"):
    """The model's volume, the image and the GPUs are the workload's alone."""
    (container,) = pod_spec(workload)["containers"]
    container |= {"image": cache["spec"]["engine"]["image"], "resources": {"limits": {"nvidia.com/gpu": 1}}}
    container["volumeMounts"] = [{"name": "models", "mountPath": "/models"}]
    pod_spec(workload)["volumes"] = [{"name": "models", "persistentVolumeClaim": {"claimName": "models"}}]
    target = {"kind": workload["kind"], "name": "smollm"}
    cache["spec"] = {"targetRef": target, "model": model, "engine": {"name": "safetensors"}}


def pod_spec(deployment):
    return deployment["spec"]["template"]["spec"]


def budget(**limit):
    spec = {"selector": {"matchLabels": {"app": "smollm"}}, **limit}
    return {
        "apiVersion": "policy/v1",
        "kind": "PodDisruptionBudget",
        "metadata": {"name": "smollm"},
        "spec": spec,
    }


def change(cluster, what, **spec):
    cluster.kubectl("patch", what, "--type=merge", "-p", json.dumps({"spec": spec}))


def set_label(cluster, value):
    change(cluster, "deployment/smollm", template={"metadata": {"labels": {"weightcache.io/cache": value}}})


def as_stored(cluster, image):
    return {"name": "safetensors", "image": cluster.image_prefix + image.name}


def weights_of(path):
    return list(path.encode()[:4])


def write_models(cluster, nodes, paths, size=4):
    """Put checkpoints of one tensor on the claim `models`, on these nodes. A smaller size cuts them."""
    script = "import os, sys; os.makedirs(own := sys.argv[1], exist_ok=True); os.chmod(own, 0o777)\n"
    script += "os.chdir(own); print('written')\n"
    for path in paths:
        is_matrix = path.startswith("matrix")
        form = {"dtype": "BF16", "shape": [1, 2]} if is_matrix else {"dtype": "U8", "shape": [4]}
        header = json.dumps({"weight": {**form, "data_offsets": [0, 4]}}).encode()
        content = len(header).to_bytes(8, "little") + header + bytes(weights_of(path)[:size])
        if folder := os.path.dirname(path):
            script += f"os.mkdir('{folder}')\n"
            script += f"""open('{folder}/config.json', 'w').write('{{"dtype": "bfloat16"}}')\n"""
        script += f"open('{path}', 'wb').write({content!r})\n"
    helpers = replace(cluster, namespace=HELPERS)
    writers = {node_of(pod): name_of(pod) for pod in helpers.pods("app=writer")}
    for node in nodes:
        write = partial(helpers.execute, writers[node], "python3", "-Sc", script, cluster.namespace)
        until(write, f"the writer on {node}, which an earlier test may have cut off")


def on_every_node(system, name, image, command, folder, **container):
    """Runs a helper as root in that folder of each node, until the tests end."""
    container |= {"name": name, "image": system.image_prefix + image.name, "command": command}
    container |= {"securityContext": {"runAsUser": 0}, "workingDir": folder}
    container["volumeMounts"] = [{"name": "own", "mountPath": folder}]
    volume = {"name": "own", "hostPath": {"path": folder, "type": "DirectoryOrCreate"}}
    helpers = replace(system, namespace=HELPERS)
    helpers.apply(daemon_set(name, {"containers": [container], "volumes": [volume]}))
    helpers.kubectl("rollout", "status", f"daemonset/{name}", f"--timeout={WAIT_SECONDS}s")


def stand_in_crd(group, kind, plural, scope):
    """It takes any fields."""
    anything = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    versions = [{"name": "v1", "served": True, "storage": True, "schema": anything}]
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{group}"},
        "spec": {
            "group": group,
            "scope": scope,
            "names": {"kind": kind, "plural": plural},
            "versions": versions,
        },
    }


def daemon_set(name, pod):
    template = {"metadata": {"labels": {"app": name}}, "spec": pod}
    spec = {"selector": {"matchLabels": {"app": name}}, "template": template}
    return {"apiVersion": "apps/v1", "kind": "DaemonSet", "metadata": {"name": name}, "spec": spec}


def with_host_paths(paths, variables, is_read_only=True):
    """A pod's volumes, and its container's fields. `paths` maps the container's to the node's."""
    names = {at: re.sub("[^a-z0-9]+", "-", at.lower())[-63:].strip("-") for at in paths}
    return [{"name": names[at], "hostPath": {"path": str(path)}} for at, path in paths.items()], {
        "volumeMounts": [{"name": names[at], "mountPath": at, "readOnly": is_read_only} for at in paths],
        "env": [{"name": name, "value": value} for name, value in variables.items()],
    }


def bare_pod(name, spec, labels):
    return {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name, "labels": labels}, "spec": spec}


def group_member(rank, spec, labels):
    """One of two pods, as LeaderWorkerSet's controller would make it."""
    own = {"name": "smollm", "group-key": "key", "worker-index": str(rank)}
    labels = labels | {f"leaderworkerset.sigs.k8s.io/{name}": value for name, value in own.items()}
    pod = bare_pod(f"member-{rank}", spec, labels)
    pod["metadata"]["annotations"] = {"leaderworkerset.sigs.k8s.io/size": "2"}
    return pod


def serving(cluster, count=1, other_than=()):
    """The ready engine pods, once there are exactly so many and none of them is one of those."""
    excluded = set(map(uid_of, other_than))

    def find():
        ready = [pod for pod in cluster.pods(ENGINES) if holds(pod, "Ready")]
        return ready if len(ready) == count and excluded.isdisjoint(map(uid_of, ready)) else None

    return until(find, f"{count} ready engines")


def await_gate(cluster, reason, selector=ENGINES):
    return await_pod(cluster, selector, lambda pod: condition(pod, GATE).get("reason") == reason)


def await_event(cluster, what, words):
    until(lambda: words in cluster.kubectl("events", f"--for={what}"), f"an Event with {words!r}")


def await_row(cluster, *columns, name="smollm"):
    """READY, ENGINES and STATUS, as `kubectl get weightcaches` shows them."""

    def row():
        return tuple(cluster.kubectl("get", "weightcache", name, "--no-headers").split()[2:5])

    until(lambda: row() == columns, f"the row {columns}")


def rolled_out(cluster, name="smollm"):
    cluster.kubectl("rollout", "status", f"deployment/{name}", f"--timeout={WAIT_SECONDS}s")


def loads(cluster, pod, container="keeper"):
    """How often this container has read a model."""
    return len(re.findall(r"Loading \S+ with the ", cluster.kubectl("logs", name_of(pod), "-c", container)))


def attached_weights(cluster, pod):
    return json.loads(cluster.execute(name_of(pod), "python3", "-c", ATTACH))


def never_unready(cluster, pod):
    now = cluster.get("pod", name_of(pod))
    return (
        uid_of(now) == uid_of(pod)
        and condition(now, "Ready") == condition(pod, "Ready")
        and holds(now, "Ready")
    )


def hurry(cluster, namespace):
    """Whether it has gone. Its controller would sleep for half a daemon's grace period, but for a change."""
    found = cluster.kubectl("get", "namespace", namespace, "--ignore-not-found")
    if found:
        cluster.kubectl("annotate", "--overwrite", "namespace", namespace, f"seen={time.time() // 5}")
    return not found


def volumes(cluster):
    return cluster.get("pv", "-l", f"weightcache.io/owner-namespace={cluster.namespace}")["items"]


def is_going(body):
    return "deletionTimestamp" in body["metadata"]


def daemon_of(engine):
    return engine["metadata"]["annotations"].get("weightcache.io/daemon-uid")


def node_of(pod):
    return pod["spec"].get("nodeName")


def uid_of(body):
    return body["metadata"]["uid"]


def await_reason(cluster, name, kind, reason):
    def find():
        found = condition(cluster.get("weightcache", name), kind)
        return found if found.get("reason") == reason else None

    return until(find, f"{kind} to have the reason {reason}")


def await_cause(cluster, name, kind, reason):
    """The message of a failure, which only Ready has."""
    await_reason(cluster, name, kind, reason)
    return await_reason(cluster, name, "Ready", reason)["message"]


def await_pod(cluster, selector, check):
    return until(lambda: next(filter(check, cluster.pods(selector)), None), f"a pod with {selector}")


def holds(body, kind):
    return condition(body, kind).get("status") == "True"


def name_of(body):
    return body["metadata"]["name"]
