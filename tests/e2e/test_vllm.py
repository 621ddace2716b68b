"""The vLLM example on real pods."""

import copy
import json
import re

import pytest

from tests.e2e.history import ready_engines, recording
from tests.e2e.images import EARLIER_VLLM, STAND_IN_GPU
from tests.e2e.objects import (
    DAEMONS,
    ENGINES,
    await_event,
    await_gate,
    await_reason,
    change,
    daemon_of,
    group_member,
    loads,
    name_of,
    never_unready,
    node_of,
    rolled_out,
    serving,
    set_label,
    stand_in_crd,
    uid_of,
)
from tests.e2e.pairs import change_engines, control_of, no_failed_request, roll_both
from tests.e2e.wheels import await_build, mounted, packages_of
from tests.support import platforms
from tests.support.policies import is_open
from tools.sandbox import ROOT
from tools.sandbox.cluster import condition, until
from weightcache_operator.api.names import STARTED_PORT

pytestmark = pytest.mark.timeout(1800)

SMALL = ["--max-model-len=256", "--kv-cache-memory-bytes=100000000", "--max-num-seqs=4", "--enforce-eager"]
ENVIRONMENT = {
    # The pods have no DNS, and vLLM must not look for its address by connecting outward.
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
}
CONSOLE_SCRIPT = """#!/usr/bin/env python3
if __name__ == "__main__":
    from vllm.entrypoints.cli.main import main
    main()
"""
ASK = """
import json, urllib.request as u
body = json.dumps(dict(prompt="The capital of France is", max_tokens=8, temperature=0, logprobs=0)).encode()
request = u.Request("http://127.0.0.1:8000/v1/completions", body, {"Content-Type": "application/json"})
print(json.dumps(json.load(u.urlopen(request, timeout=60))["choices"][0]["logprobs"]))
"""
DOWNLOAD = """
import fnmatch, json, os, shutil, sys
ignored = json.loads(os.environ.get("STORAGE_IGNORE_PATTERNS", "[]"))
for name in os.listdir("/model"):
    if not any(fnmatch.fnmatch(name, each) for each in ignored):
        shutil.copyfile(f"/model/{name}", f"{sys.argv[2]}/{name}")
"""
SCRAPE = """
import sys, urllib.request
print(urllib.request.urlopen(f"http://127.0.0.1:{sys.argv[1]}/metrics").read().decode())
"""
SHARE_CACHES = """
import glob, os
(root,) = glob.glob("/run/weightcache-caches/compiled/*/vllm")
found = [os.path.join(at, name) for at, _, names in os.walk(root) for name in ["", *names]]
assert any(map(os.path.isfile, found)), found
print(os.getuid(), [each for each in found if not os.access(each, os.R_OK | os.W_OK)])
"""


@pytest.fixture
def example(local, unavailable, namespace, tmp_path):
    if not packages_of("vllm").exists():
        unavailable("needs vLLM's wheel in build/vllm, which `make test` installs")
    volumes, as_image = mounted("vllm", tmp_path, ENVIRONMENT, vllm=CONSOLE_SCRIPT)
    cluster = namespace("privileged")
    cache, deployment, _ = cluster.example("vllm-cache.yaml")
    cache["metadata"]["name"] = deployment["metadata"]["name"] = "smollm"
    cache["spec"] |= {"model": "/model", "gpus": 0, "podTemplate": {"volumes": volumes, **as_image}}
    cache["spec"]["engine"] |= {"image": STAND_IN_GPU.name, "args": SMALL}
    deployment["spec"]["selector"] = {"matchLabels": {"app": "smollm"}}
    template = deployment["spec"]["template"]
    template["metadata"]["labels"] = {"app": "smollm", "weightcache.io/cache": "smollm"}
    template["spec"]["volumes"] = volumes
    (container,) = template["spec"]["containers"]
    del container["resources"]
    container |= {"image": STAND_IN_GPU.name, "command": ["vllm", "serve"], **as_image}
    container["args"] = ["/model", *SMALL, "--host=0.0.0.0"]
    container["readinessProbe"] |= {"periodSeconds": 2, "timeoutSeconds": 10}
    return cluster, cache, deployment


def with_service(cluster, deployment):
    service = cluster.example("vllm-cache.yaml")[2]
    service["metadata"]["name"], service["spec"]["selector"] = "smollm", {"app": "smollm"}
    (container,) = deployment["spec"]["template"]["spec"]["containers"]
    container["lifecycle"] = {"preStop": {"sleep": {"seconds": 8}}}  # until every node has dropped it
    return deployment, service


def answer(cluster, pod):
    return json.loads(until(lambda: cluster.execute(name_of(pod), "python3", "-c", ASK), "an answer"))


def attached_cores(cluster, pod):
    log = cluster.kubectl("logs", name_of(pod), "-c", "engine")
    return re.findall(r"EngineCore pid=(\d+).*Attached to \d+ cached tensors", log)


def test_stock_vllm_restarts_in_place_and_gives_the_same_answer_with_the_label_alone(example):
    cluster, cache, deployment = example
    as_root = copy.deepcopy(deployment)
    # An image that knows no such user needs a HOME and a USER, with or without a cache.
    (container,) = deployment["spec"]["template"]["spec"]["containers"]
    own = [{"name": "HOME", "value": "/tmp"}, {"name": "USER", "value": "engine"}]
    container |= {"securityContext": {"runAsUser": 1234}, "env": [*container["env"], *own]}
    cluster.apply(cache)
    await_build(cluster)
    cluster.apply(deployment)
    (engine,), (daemon,) = serving(cluster), cluster.pods(DAEMONS)
    expected = answer(cluster, engine)
    assert len(set(expected["token_logprobs"])) == 8
    assert cluster.execute(name_of(engine), "python3", "-c", SHARE_CACHES) == "1234 []\n"
    assert cluster.execute(name_of(daemon), "id", "-u") == "65532\n"

    (core,) = attached_cores(cluster, engine)
    cluster.execute(name_of(engine), "kill", "-9", core)
    until(lambda: set(attached_cores(cluster, engine)) - {core}, "another core to attach")
    assert answer(cluster, engine) == expected
    (now,) = serving(cluster)
    assert (uid_of(now), now["status"]["containerStatuses"][0]["restartCount"]) == (uid_of(engine), 0)
    assert loads(cluster, daemon) == 1
    await_event(cluster, "weightcache/smollm", "CoreKilled: an engine of smollm-daemon-0 has restarted")

    # A pod that would load other weights fails, and the Deployment is told what differs.
    container["args"].append('--hf-overrides={"rms_norm_eps": 0.5}')
    cluster.apply(deployment)
    await_event(cluster, "deployment/smollm", "rms_norm_eps: wanted 0.5")

    as_root["spec"]["template"]["metadata"]["labels"]["weightcache.io/cache"] = "auto"
    cluster.apply(as_root)
    await_build(cluster, "smollm-deployment")
    assert never_unready(cluster, now)
    rolled_out(cluster)
    (second,) = serving(cluster, other_than=[engine])
    assert (answer(cluster, second), len(attached_cores(cluster, second))) == (expected, 1)
    assert second["status"]["containerStatuses"][0]["restartCount"] == 0
    assert cluster.execute(name_of(second), "id", "-u") == "0\n"


@pytest.mark.long
def test_auto_goes_on_a_serving_deployment_and_comes_off_with_no_failed_request(example):
    cluster, _, deployment = example
    del deployment["spec"]["template"]["metadata"]["labels"]["weightcache.io/cache"]
    served = with_service(cluster, deployment)
    cluster.apply(*served, *control_of(*served))
    (plain,) = serving(cluster)
    expected = answer(cluster, plain)

    with no_failed_request(cluster, "/v1/models"):
        set_label(cluster, "auto")
        cluster.kubectl("rollout", "restart", "deployment/control")
        until(lambda: cluster.pods(DAEMONS), "a daemon pod")
        await_build(cluster, "smollm-deployment")
        (cached,) = serving(cluster, other_than=[plain])
        assert (answer(cluster, cached), len(attached_cores(cluster, cached))) == (expected, 1)

        set_label(cluster, None)
        (last,) = serving(cluster, other_than=[cached])
        assert (answer(cluster, last), attached_cores(cluster, last)) == (expected, [])
        until(lambda: not cluster.get("weightcaches")["items"] + cluster.pods(DAEMONS), "the cache to go")
    assert cluster.get("deployment", "smollm")["metadata"]["generation"] == 3  # we restarted nothing


@pytest.mark.long
def test_a_cache_and_its_workload_change_their_weights_in_either_order(example):
    cluster, cache, deployment = example
    (container,) = deployment["spec"]["template"]["spec"]["containers"]

    def as_dtype(body, holder, dtype):
        holder["args"] = [*(each for each in holder["args"] if "--dtype" not in each), f"--dtype={dtype}"]
        cluster.apply(body)

    as_dtype(cache, cache["spec"]["engine"], "bfloat16")
    await_build(cluster)
    as_dtype(deployment, container, "bfloat16")
    (first,) = serving(cluster)
    expected = answer(cluster, first)

    with recording(cluster) as history:
        as_dtype(cache, cache["spec"]["engine"], "float32")
        until(
            lambda: "you to update or restart" in cluster.kubectl("describe", "weightcache"), "a build", 900
        )
        assert [*map(uid_of, cluster.pods(ENGINES))] == [uid_of(first)]
        as_dtype(deployment, container, "float32")
        (second,) = serving(cluster, other_than=[first])
        assert answer(cluster, second) != expected
        await_reason(cluster, "smollm", "UpToDate", "AsExpected")

        as_dtype(deployment, container, "bfloat16")
        await_reason(cluster, "smollm", "Degraded", "CacheMiss")
        as_dtype(cache, cache["spec"]["engine"], "bfloat16")
        until(
            lambda: not cluster.kubectl("get", "pod", name_of(second), "--ignore-not-found"), "its end", 900
        )
    assert answer(cluster, *serving(cluster)) == expected
    assert history.least(ready_engines) == 1


@pytest.mark.long
def test_a_successor_borrows_its_predecessors_memory_and_one_that_fails_there_goes_elsewhere(example):
    cluster, cache, deployment = example
    served = with_service(cluster, deployment)
    control = control_of(*served)
    (container,) = deployment["spec"]["template"]["spec"]["containers"]
    container["args"] = [each for each in container["args"] if "--kv-cache" not in each] + ["--block-size=32"]
    container["env"] = [*container["env"], {"name": "STAND_IN_GPU", "value": "small"}]
    container["env"].append({"name": "TRITON_INTERPRET", "value": "1"})
    cluster.apply(cache, *control)
    await_build(cluster)
    cluster.apply(*served)
    (old,) = serving(cluster)
    expected = answer(cluster, old)

    def await_log(pod, words):
        until(lambda: words in cluster.kubectl("logs", name_of(pod), "-c", "engine"), repr(words))

    with no_failed_request(cluster, "/v1/models"), recording(cluster) as history:
        roll_both(cluster, "restart")
        await_log(old, "blocks to another engine")
        (new,) = serving(cluster, other_than=[old])
        cost = cluster.get("pod", name_of(old))["metadata"]["annotations"]
        assert int(cost["controller.kubernetes.io/pod-deletion-cost"]) < 0
        await_log(new, "The KV cache has grown")
        assert (daemon_of(new), answer(cluster, new)) == (daemon_of(old), expected)

        rolled_out(cluster, "control")
        for each in (deployment, control[0]):
            each["spec"]["template"]["spec"]["containers"][0]["args"].append("--max-model-len=100000")
            cluster.apply(each)
        until(lambda: "failed beside the pod that it replaces" in cluster.kubectl("events"), "its failure")
        until(lambda: len(cluster.pods(DAEMONS)) == 2, "a replica of its own")
    assert history.least(ready_engines) == 1
    assert never_unready(cluster, new)


@pytest.mark.long
@pytest.mark.parametrize("order", ["workload", "workload cache", "cache workload"])
def test_set_image_with_no_room_for_a_replica_shares_the_old_weights_and_fails_no_request(
    example, unavailable, order
):
    cluster, cache, deployment = example
    name = "smollm" if "cache" in order else "smollm-deployment"
    if not (earlier := ROOT / "build/earlier-vllm").exists():
        unavailable("needs the earlier release of vLLM, which `make earlier-vllm` installs")
    served, template = with_service(cluster, deployment), deployment["spec"]["template"]
    template["spec"]["volumes"].append({"name": "earlier", "hostPath": {"path": str(earlier)}})
    (container,) = template["spec"]["containers"]
    container["volumeMounts"].append({"name": "earlier", "mountPath": "/earlier-vllm", "readOnly": True})
    (path,) = (each for each in container["env"] if each["name"] == "PYTHONPATH")
    path["value"] = f"/release:{path['value']}"
    container["image"] = EARLIER_VLLM.name
    if "cache" in order:
        cache["spec"]["engine"]["image"] = EARLIER_VLLM.name  # it has the same volumes and variables
        cluster.apply(cache)
    else:
        template["metadata"]["labels"]["weightcache.io/cache"] = "auto"
    cluster.apply(*served, *control_of(*served))
    until(lambda: cluster.pods(DAEMONS), "a daemon pod")
    await_build(cluster, name)
    (old,), (daemon,) = serving(cluster), cluster.pods(DAEMONS)
    expected = answer(cluster, old)

    def up_to_date():
        return condition(cluster.get("weightcache", name), "UpToDate")

    with no_failed_request(cluster, "/v1/models"), recording(cluster) as history:
        # These pods have no GPU, so a quota on those with requests, the daemons, stands for a full cluster.
        cluster.kubectl("create", "quota", "full", "--hard=pods=1", "--scopes=NotBestEffort")
        until(lambda: cluster.get("quota", "full")["status"].get("used") == {"pods": "1"}, "a count")
        for changed in order.split():
            if changed == "cache":
                change(cluster, "weightcache/smollm", engine={"image": STAND_IN_GPU.name})
                until(lambda: up_to_date()["status"] == "False", "the operator to see that")
            else:
                change_engines(cluster, image=STAND_IN_GPU.name)
                (new,) = serving(cluster, other_than=[old])
        assert "kept 0.0 MiB of its own" in cluster.kubectl("logs", name_of(new), "-c", "engine")
        assert (daemon_of(new), answer(cluster, new)) == (uid_of(daemon), expected)
        until(lambda: len(cluster.pods(ENGINES)) == 1, "the old pod's end")
        if "cache" in order:
            change(cluster, "weightcache/smollm", engine={"image": EARLIER_VLLM.name})
        else:
            assert "has another image" in up_to_date()["message"]

        rolled_out(cluster, "control")
        roll_both(cluster, "undo")
        (undone,) = serving(cluster, other_than=[new])
        assert "from disk" not in cluster.kubectl("logs", name_of(undone), "-c", "engine")
        until(lambda: up_to_date()["status"] == "True", "UpToDate")
        cluster.kubectl("delete", "quota", "full")
    assert history.least(ready_engines) == 1
    assert [uid_of(each) for each in cluster.pods(DAEMONS)] == [uid_of(daemon)]


@pytest.mark.long
def test_a_standby_keeps_the_pod_ready_and_a_crash_loop_fails_it(example):
    cluster, _, deployment = example
    template = deployment["spec"]["template"]
    template["metadata"]["labels"]["weightcache.io/cache"] = "auto"
    template["metadata"]["annotations"] = {"weightcache.io/run": "standby"}
    template["spec"]["containers"][0]["args"].append("--gpu-memory-utilization=0.1")
    cluster.apply(deployment)
    until(lambda: cluster.pods(DAEMONS), "a daemon pod")
    await_build(cluster, "smollm-deployment")
    (engine,), (daemon,) = serving(cluster), cluster.pods(DAEMONS)
    expected = answer(cluster, engine)

    def metrics(pod, port):
        return cluster.execute(name_of(pod), "python3", "-c", SCRAPE, str(port))

    def container():
        return cluster.get("pod", name_of(engine))["status"]["containerStatuses"][0]

    def restarts():
        (replica,) = cluster.get("weightcache", "smollm-deployment")["status"]["replicaStatuses"]
        return replica.get("engineRestarts")

    until(lambda: "weightcache_standby_ready 1.0" in metrics(engine, 8000), "a standby")
    active, _ = attached_cores(cluster, engine)
    cluster.execute(name_of(engine), "kill", "-9", active)
    assert answer(cluster, engine) == expected
    until(lambda: restarts() == {"CoreKilled": 1}, "the count in the status")
    assert 'weightcache_engine_restarts_total{reason="CoreKilled"} 1.0' in metrics(daemon, 7481)
    assert "weightcache_core_pause_seconds_count 1.0" in metrics(engine, 8000)
    assert never_unready(cluster, engine)
    assert container()["restartCount"] == 0

    def crash_again():
        if not (ended := container()["lastState"].get("terminated")):
            cluster.execute(name_of(engine), "kill", "-9", *attached_cores(cluster, engine))
        return ended

    assert until(crash_again, "the container to fail")["exitCode"] == 1


@pytest.mark.long
def test_a_pod_like_kserves_attaches_with_the_label_alone_and_keeps_its_command(example):
    cluster, _, deployment = example
    own, template = deployment["spec"]["template"]["spec"], platforms.kserve()
    (stand_in,), (container,) = own["containers"], template["spec"]["containers"]
    template["metadata"]["labels"]["app"] = "smollm"
    template["metadata"]["annotations"] = {"weightcache.io/run": "fork"}
    # The model's folder stands in for the claim, and BusyBox for bash.
    (model,) = (each for each in own["volumes"] if each["name"] == "model")
    template["spec"]["volumes"][-1] = model | {"name": "source"}
    template["spec"]["volumes"] += own["volumes"]
    del container["volumeMounts"][-1]["subPath"], container["resources"]
    container["volumeMounts"] += stand_in["volumeMounts"]
    container["env"] += stand_in["env"]
    container["command"][0] = "sh"
    container |= {"name": "engine", "image": stand_in["image"], "args": [*SMALL, "--host=0.0.0.0"]}
    container["readinessProbe"]["timeoutSeconds"] = 10
    deployment["spec"]["template"] = template
    cluster.apply(deployment)
    until(lambda: cluster.pods(DAEMONS), "a daemon pod")
    await_build(cluster, "smollm-deployment")
    (engine,) = serving(cluster)
    assert engine["spec"]["containers"][0]["command"] == container["command"]
    assert cluster.execute(name_of(engine), "sh", "-c", "echo $(id -u) $HOME") == "1000 /home\n"

    expected, (core,) = answer(cluster, engine), attached_cores(cluster, engine)
    cluster.execute(name_of(engine), "kill", "-9", core)
    until(lambda: set(attached_cores(cluster, engine)) - {core}, "another core to attach")
    assert answer(cluster, engine) == expected
    assert cluster.get("pod", name_of(engine))["status"]["containerStatuses"][0]["restartCount"] == 0


@pytest.mark.long
def test_a_pod_of_kserves_that_downloads_no_weights_attaches_to_its_daemons(example):
    cluster, _, deployment = example
    own, template = deployment["spec"]["template"]["spec"], platforms.inference_service()
    (stand_in,), spec = own["containers"], template["spec"]
    (container,), (initializer,) = spec["containers"], spec["initContainers"]
    template["metadata"]["labels"]["app"] = "smollm"
    # The model's folder stands in for the store, and a copy for KServe's download.
    spec["volumes"][1:] = own["volumes"]
    initializer |= {"image": stand_in["image"], "command": ["python3", "-c", DOWNLOAD], "env": []}
    initializer["volumeMounts"][1:] = (at for at in stand_in["volumeMounts"] if at["mountPath"] == "/model")
    del spec["serviceAccountName"], container["resources"]
    container["volumeMounts"] += stand_in["volumeMounts"]
    container["command"][0] = "python3"
    container["args"] += [*SMALL, "--host=0.0.0.0", "--port=8000"]
    container |= {field: stand_in[field] for field in ("name", "image", "env", "ports", "readinessProbe")}
    deployment["spec"]["template"] = template
    cluster.apply(deployment)
    until(lambda: cluster.pods(DAEMONS), "a daemon pod")
    await_build(cluster, "smollm-deployment")
    (engine,) = serving(cluster)
    files = cluster.execute(name_of(engine), "ls", "/mnt/models")
    assert ("config.json" in files, "model.safetensors" in files) == (True, False)
    assert attached_cores(cluster, engine)
    assert answer(cluster, engine)["tokens"]


@pytest.mark.long
def test_with_its_keeper_in_its_own_container_stock_vllm_restarts_in_place(example):
    cluster, cache, deployment = example
    cache["spec"] = {"targetRef": {"kind": "Deployment", "name": "smollm"}, "placement": "Sidecar"}
    cluster.apply(cache, deployment)
    await_build(cluster)
    (engine,) = serving(cluster)
    expected, (core,) = answer(cluster, engine), attached_cores(cluster, engine)
    assert (len(set(expected["token_logprobs"])), cluster.pods(DAEMONS)) == (8, [])

    cluster.execute(name_of(engine), "kill", "-9", core)
    until(lambda: set(attached_cores(cluster, engine)) - {core}, "another core to attach")
    assert answer(cluster, engine) == expected
    assert loads(cluster, engine, "engine") == 1


@pytest.mark.long
@pytest.mark.parametrize("label", ["smollm", "auto"])
def test_a_model_on_two_nodes_is_one_replica_and_its_engines_bind_by_rank(example, label):
    """Bare pods with its labels stand in for LeaderWorkerSet's controller."""
    cluster, cache, deployment = example
    name = "smollm-leaderworkerset" if label == "auto" else label
    template = deployment["spec"]["template"]
    (container,) = template["spec"]["containers"]
    # As in the example, since ranks talk through more shared memory than a container has by default.
    template["spec"]["volumes"] = [
        *template["spec"]["volumes"],
        {"name": "shm", "emptyDir": {"medium": "Memory"}},
    ]
    container["volumeMounts"] = [*container["volumeMounts"], {"name": "shm", "mountPath": "/dev/shm"}]
    env = [each for each in container["env"] if each["name"] not in ("VLLM_HOST_IP", "GLOO_SOCKET_IFNAME")]
    env += [{"name": "VLLM_HOST_IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}]
    env += [{"name": "GLOO_SOCKET_IFNAME", "value": "eth0"}]
    cache["spec"]["podTemplate"]["env"], cache["spec"]["nodes"] = env, 2
    cache["spec"]["engine"]["args"] = [*SMALL, "--pipeline-parallel-size=2"]
    template["metadata"]["labels"]["weightcache.io/cache"] = label
    if label == "auto":
        container["args"].append("--pipeline-parallel-size=2")
        cluster.apply(
            stand_in_crd("leaderworkerset.x-k8s.io", "LeaderWorkerSet", "leaderworkersets", "Namespaced")
        )
        kind = {"apiVersion": "leaderworkerset.x-k8s.io/v1", "kind": "LeaderWorkerSet"}
        spec = {"leaderWorkerTemplate": {"size": 2, "workerTemplate": template}}
        until(
            lambda: cluster.apply({**kind, "metadata": {"name": "smollm"}, "spec": spec}) or True, "the kind"
        )
    else:
        cluster.apply(cache)
        await_build(cluster)

    def member(rank, *words):
        arguments = [*container["args"], "--host=::", "--nnodes=2", f"--node-rank={rank}", *words]
        own = {name: value for name, value in container.items() if not (rank and name.endswith("Probe"))}
        spec = {**template["spec"], "containers": [{**own, "env": env, "args": arguments}]}
        cluster.apply(group_member(rank, spec, template["metadata"]["labels"]))

    member(0, "--master-addr=$(VLLM_HOST_IP)")
    leader = until(lambda: cluster.get("pod", "member-0")["status"].get("podIP"), "the leader's address")
    await_build(cluster, name)
    await_gate(cluster, "EngineStarting")
    member(1, f"--master-addr={leader}", "--headless")
    engines, daemons = (sorted(pods, key=name_of) for pods in (serving(cluster, 2), cluster.pods(DAEMONS)))
    assert [*map(daemon_of, engines)] == [*map(uid_of, daemons)]
    assert len({*map(node_of, engines)}) == 2
    assert len(set(answer(cluster, engines[0])["token_logprobs"])) == 8
    (replica,) = cluster.get("weightcache", name)["status"]["replicaStatuses"]
    assert replica["followers"] == [f"{name}-daemon-0-node-1"]

    policies = {
        each["metadata"]["ownerReferences"][0]["uid"]: each
        for each in cluster.get("networkpolicies")["items"]
    }
    for engine, served in zip(engines, ({8000}, set()), strict=True):
        sockets = cluster.execute(name_of(engine), "cat", "/proc/net/tcp", "/proc/net/tcp6")
        listening = {int(port, 16) for port in re.findall(r":(\w{4}) 0+:0000 0A ", sockets)} - {STARTED_PORT}
        assert {port for port in listening if is_open(policies[uid_of(engine)], port)} == served < listening

    def renewed():
        now = cluster.pods(DAEMONS)
        return len(now) == 2 and {*map(uid_of, now)}.isdisjoint(map(uid_of, daemons))

    cluster.kubectl("delete", "pod", name_of(daemons[1]), "--wait=false")
    if label == "auto":  # only the set's next pods would call for another group
        until(lambda: not cluster.pods("weightcache.io/role"), "the group to go")
    else:
        until(renewed, "a new group")
    assert cluster.pods(ENGINES) == []
