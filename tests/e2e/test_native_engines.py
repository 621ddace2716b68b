"""SGLang's own daemon on real pods. SGLang, the GPUs and LeaderWorkerSet are stand-ins."""

import json

import pytest

from sandbox.cluster import CommandError, condition, until
from tests.e2e.images import STAND_IN_ENGINES
from tests.e2e.objects import (
    DAEMONS,
    ENGINES,
    GATE,
    await_gate,
    await_reason,
    bare_pod,
    change,
    daemon_of,
    loads,
    name_of,
    never_unready,
    node_of,
    rolled_out,
    serving,
    uid_of,
)

LWS = "leaderworkerset.sigs.k8s.io"
SCRIPT = "/run/weightcache-caches"
# A release that has no descriptor transport.
OLDER = [{"name": "PYTHONPATH", "value": "/opt/older"}]
ASK = "import sys, urllib.request as u; print(u.urlopen(f'http://127.0.0.1:{sys.argv[1]}/health').read().decode())"
KILL_RANK = f"""
import json, os
records = map(json.loads, open('{SCRIPT}/log-%d' % os.getuid()))
os.kill([each['pid'] for each in records if each['kind'] == 'rank'][-1], 9)
"""


@pytest.fixture
def example(models, advertise_gpus):
    """With the stand-ins' image and a model on a claim, and named as the other tests' helpers expect."""
    advertise_gpus("1")
    made = []

    def make(name, pod_security="baseline", **spec):
        cluster = models(pod_security, "base/model.safetensors", "next/model.safetensors")
        made.append(cluster)
        text = json.dumps(cluster.example(name)[:2])
        for model in ("Qwen/Qwen3-8B", "/models/large"):
            text = text.replace(model, "/models/base")
        cache, workload = json.loads(text)
        image = cluster.image_prefix + STAND_IN_ENGINES.name
        cache["spec"] |= {"model": "pvc://models/base", "gpus": 1, **spec}
        cache["spec"]["engine"]["image"] = image
        cache["metadata"]["name"] = workload["metadata"]["name"] = "smollm"
        workload["spec"]["selector"] = {"matchLabels": {"app": "smollm"}}
        template = (
            workload["spec"].get("template") or workload["spec"]["leaderWorkerTemplate"]["workerTemplate"]
        )
        template["metadata"]["labels"] = {"app": "smollm", "weightcache.io/cache": "smollm"}
        template["spec"]["volumes"] = [{"name": "models", "persistentVolumeClaim": {"claimName": "models"}}]
        (container,) = template["spec"]["containers"]
        container |= {"image": image, "volumeMounts": [{"name": "models", "mountPath": "/models"}]}
        container.get("readinessProbe", {})["periodSeconds"] = 1
        return cluster, cache, workload, template

    yield make
    for cluster in made:
        print(cluster.describe_trouble())
        cluster.kubectl("delete", "deployments,weightcaches", "--all", "--wait=false")
        cluster.kubectl("delete", "pods", "-l", ENGINES, "--wait=false")
        until(lambda at=cluster: not at.pods("weightcache.io/role"), "free GPUs")


def answer(cluster, pod):
    said = json.loads(cluster.execute(name_of(pod), "python3", "-c", ASK, "30000"))
    return said | {"weights": bytes(said["weights"] or ())}


def test_a_deployment_needs_only_the_label(example):
    cluster, cache, deployment, template = example("sglang.yaml", "restricted")
    restricted = cluster.example("smollm.yaml")[1]["spec"]["template"]["spec"]["containers"][0][
        "securityContext"
    ]
    del restricted["runAsUser"]
    (container,) = template["spec"]["containers"]
    container["securityContext"] = restricted
    del container["readinessProbe"]  # so that only our gate holds traffic back
    cluster.apply(cache)
    await_reason(cluster, "smollm", "Ready", "Ready")
    (daemon,) = cluster.pods(DAEMONS)

    cluster.execute(name_of(daemon), "touch", f"{SCRIPT}/hold-warm-up")
    cluster.apply(deployment)
    starting = name_of(await_gate(cluster, "EngineStarting"))
    until(lambda: "attaching with" in cluster.kubectl("logs", starting, "-c", "engine"), "the launcher")
    assert condition(cluster.get("pod", starting), GATE)["status"] == "False"
    cluster.execute(name_of(daemon), "rm", f"{SCRIPT}/hold-warm-up")
    (first,) = serving(cluster)
    said = answer(cluster, first)
    assert (said["from"], said["weights"], said["uid"]) == ("daemon", b"base", 65532)

    cluster.kubectl("rollout", "restart", "deployment/smollm")
    rolled_out(cluster)
    (second,) = serving(cluster, other_than=[first])
    assert (answer(cluster, second)["weights"], loads(cluster, daemon)) == (b"base", 1)

    cluster.execute(name_of(daemon), "python3", "-c", KILL_RANK)
    until(lambda: loads(cluster, daemon) == 2, "the daemon's next life")
    await_reason(cluster, "smollm", "Ready", "Ready")
    assert never_unready(cluster, second)

    (script,) = container["args"]
    wrong = {**template["spec"], "containers": [{**container, "args": [f"{script.strip()} --dtype=half"]}]}
    with pytest.raises(CommandError, match="--dtype half and the cache bfloat16"):
        cluster.apply(bare_pod("wrong", wrong, template["metadata"]["labels"]))

    change(cluster, "weightcache/smollm", model="pvc://models/next")
    assert "engine pods that fit it" in await_reason(cluster, "smollm", "Ready", "Progressing")["message"]
    assert never_unready(cluster, second)
    container["args"] = [script.replace("/models/base", "/models/next")]
    cluster.apply(deployment)
    (third,) = serving(cluster, other_than=[second])
    assert answer(cluster, third)["weights"] == b"next"


def test_an_sglang_with_no_descriptors_gets_host_namespaces_by_itself(example):
    cluster, cache, deployment, template = example("sglang.yaml", "privileged", podTemplate={"env": OLDER})
    template["spec"]["containers"][0]["env"] = OLDER
    cluster.apply(cache, deployment)
    (engine,), (daemon,) = serving(cluster), cluster.pods(DAEMONS)
    said = answer(cluster, engine)
    assert (said["from"], said["weights"]) == ("daemon", b"base")
    assert [(pod["spec"]["hostPID"], pod["spec"]["hostIPC"]) for pod in (engine, daemon)] == [
        (True, True)
    ] * 2
    await_reason(cluster, "smollm", "Ready", "Ready")
    for kind in ("Autotuned", "WorkspaceReleased"):
        assert await_reason(cluster, "smollm", kind, "LeftToEngine")["status"] == "False"
    assert cluster.get("weightcache", "smollm")["status"]["resolved"]["transport"] == "ipc"


def test_as_a_sidecar_it_needs_none_and_outlives_the_engines_container(example):
    cluster, cache, deployment, template = example(
        "sglang.yaml", placement="Sidecar", podTemplate={"env": OLDER}
    )
    template["spec"]["containers"][0]["env"] = OLDER
    template["spec"]["securityContext"] = {"runAsUser": 1234}
    cluster.apply(cache, deployment)
    (pod,) = serving(cluster)
    cluster.execute(name_of(pod), "python3", "-c", KILL_RANK.replace("'rank'", "'engine'"))
    until(lambda: cluster.pods(ENGINES)[0]["status"]["containerStatuses"][0]["restartCount"], "a restart")
    cluster.wait("--for=jsonpath={.status.containerStatuses[0].ready}=true", f"pod/{name_of(pod)}")
    said = answer(cluster, pod)
    assert (said["weights"], said["uid"], loads(cluster, pod, "weightcache-keeper")) == (b"base", 1234, 1)


def test_a_model_on_two_nodes_is_one_replica_and_its_engines_bind_by_rank(example):
    cluster, cache, _, template = example("vllm-two-nodes.yaml")
    cache["spec"]["engine"] |= {"name": "sglang", "args": []}
    template["spec"]["containers"][0]["args"] = [
        "exec python3 -m sglang.launch_server --model-path /models/base --host 0.0.0.0"
        ' --nnodes 2 --node-rank "$LWS_WORKER_INDEX"'
    ]
    cluster.apply(cache)
    await_reason(cluster, "smollm", "Ready", "Ready")

    def member(rank):
        """As LeaderWorkerSet would make it."""
        own = {f"{LWS}/name": "smollm", f"{LWS}/group-key": "key", f"{LWS}/worker-index": str(rank)}
        env = {"LWS_WORKER_INDEX": str(rank)}
        (container,) = template["spec"]["containers"]
        container = {**container, "env": [{"name": name, "value": value} for name, value in env.items()]}
        spec = {**template["spec"], "containers": [container]}
        return bare_pod(f"member-{rank}", spec, template["metadata"]["labels"] | own)

    cluster.apply(member(1))
    await_gate(cluster, "NoReplica")
    cluster.apply(member(0))
    engines, daemons = (sorted(pods, key=name_of) for pods in (serving(cluster, 2), cluster.pods(DAEMONS)))
    assert [*map(daemon_of, engines)] == [*map(uid_of, daemons)]
    assert len({*map(node_of, engines)}) == 2
    for said in (answer(cluster, each) for each in engines):
        assert (said["weights"], "--tensor-parallel-size=2" in said["words"]) == (b"base", True)
    (replica,) = cluster.get("weightcache", "smollm")["status"]["replicaStatuses"]
    assert replica["followers"] == ["smollm-daemon-0-node-1"]

    cluster.execute(name_of(daemons[1]), "python3", "-c", KILL_RANK)
    until(lambda: [loads(cluster, each) for each in daemons] == [2, 2], "both daemons to start again")

    cluster.kubectl("delete", "pod", name_of(daemons[1]), "--wait=false")

    def renewed():
        now = cluster.pods(DAEMONS)
        return len(now) == 2 and {*map(uid_of, now)}.isdisjoint(map(uid_of, daemons))

    until(renewed, "a new group")
    await_reason(cluster, "smollm", "Ready", "Ready")
    assert cluster.pods(ENGINES) == []
