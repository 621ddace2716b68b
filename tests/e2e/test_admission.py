"""What the API server and the webhook refuse, and what they leave alone."""

import json

import pytest

from tests.e2e.objects import change
from tools.sandbox.cluster import Cluster, CommandError

VLLM = {"name": "vllm", "image": "any"}
SGLANG = {"name": "sglang", "image": "any"}
DRAFT = [{"name": "draft", "model": "/x", "engine": "vllm"}]


@pytest.fixture
def dry_run(system):
    cluster = Cluster(system.kubeconfig, system.launcher)

    def submit(body):
        return json.loads(
            cluster.kubectl("create", "--dry-run=server", "-ojson", "-f-", stdin=json.dumps(body))
        )

    return submit


def pod(labels, **spec):
    spec = {"containers": [{"name": "main", "image": "any"}], **spec}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "pod", "labels": labels}, "spec": spec}


@pytest.mark.parametrize(
    ("nonsense", "message"),
    [
        ({"model": "meta-llama/Llama-3.1-8B"}, "must be hf://NAME"),
        ({"model": "pvc://Not_A_Claim/x"}, "must be hf://NAME"),
        ({"model": "pvc://models/../../etc"}, "must stay within its claim"),
        ({"components": [{"name": "a", "model": "pvc://models/a/.."}]}, "must stay within its claim"),
        ({"model": "s3://bucket/a/../b"}, "must stay within its claim or bucket"),
        ({"model": "gs://"}, "gs://BUCKET/PATH"),
        ({"model": "oci://registry.example/$(TAG)"}, "oci://IMAGE"),
        ({"gpus": 0, "transport": "vmm"}, "need a GPU"),
        ({"gpus": 1, "transport": "memfd"}, "set gpus to 0"),
        ({"autotune": "Always"}, "spec.autotune: Unsupported value"),
        ({"autotune": True}, "spec.autotune: Unsupported value"),
        ({"warmup": {"function": "warm.py"}}, "must be MODULE:FUNCTION"),
        ({"gpuAccess": "DRA"}, "gpuAccess needs a GPU"),
        ({"gpus": 1, "gpuAccess": "SameContainer"}, "set placement to Sidecar"),
        ({"gpus": 2, "engine": {"name": "safetensors", "image": "any"}}, "cannot shard"),
        ({"placement": "Sidecar", "replicas": 2}, "scale the Deployment"),
        ({"placement": "Sidecar", "podTemplate": {"nodeSelector": {"a": "b"}}}, "the pod is the engine's"),
        ({"enginesPerReplica": 0}, "spec.enginesPerReplica"),
        ({"engine": {"image": "any", "args": ["--failure-file=/x"]}}, "must be --dtype="),
        ({"gpus": 1, "nodes": 2, "engine": VLLM, "components": DRAFT}, "spans nodes takes no components"),
        ({"gpus": 1, "nodes": 2}, "nodes needs the engine vllm or sglang"),
        ({"gpus": 1, "nodes": 2, "engine": VLLM, "placement": "Sidecar"}, "and placement Pod"),
        ({"components": [{"name": "a", "model": "/x", "args": ["-tp=2"]}]}, "must be --dtype="),
        ({"components": [{"name": "model", "model": "/x"}]}, "is spec.model's"),
        ({"components": [{"name": "a=b", "model": "/x"}]}, "must be letters"),
        ({"components": [{"name": "a", "model": "/x"}] * 2}, "Duplicate value"),
        ({"hub": {"tokenSecret": {"name": "other/secret"}}}, "must be the name of an object"),
        ({"podTemplate": {"labels": {"weightcache.io/cache": "a"}}}, "are the operator's"),
        ({"podTemplate": {"volumes": [{"name": "weightcache-sockets"}]}}, "are the operator's"),
        ({"podTemplate": {"volumeMounts": [{"name": "a", "mountPath": "/a"}]}}, "must name one of"),
        ({"podTemplate": {"resources": {"limits": {"nvidia.com/gpu": 1}}}}, "with spec.gpus"),
        ({"podTemplate": {"hostPID": True}}, "unknown field"),
        ({"tier": "Host"}, "need a GPU to run on"),
        ({"components": [{"name": "a", "model": "/x", "tier": "Auto"}]}, "need a GPU to run on"),
        ({"gpus": 1, "tier": "host"}, "spec.tier: Unsupported value"),
        ({"gpus": 1, "tier": "Auto", "engine": VLLM}, "need their weights on the GPU"),
        ({"gpus": 1, "tier": "Host", "engine": SGLANG}, "need their weights on the GPU"),
        (
            {
                "gpus": 1,
                "components": [{"name": "a", "model": "/x", "engine": "vllm", "tier": "Host"}],
            },
            "need their weights on the GPU",
        ),
        ({"residency": {"parking": True}}, "parking frees a GPU's memory"),
        ({"gpus": 1, "residency": {"gpuMemory": "20 gigs"}}, "must be bytes above 0"),
        ({"gpus": 1, "residency": {"gpuMemory": "0Gi"}}, "must be bytes above 0"),
        ({"gpus": 1, "residency": {"gpuMemory": 0}}, "must be bytes above 0"),
        ({"replicas": -1}, "spec.replicas"),
        ({"engine": {"name": "transformers"}}, "give model and engine.image, or a targetRef"),
        ({"model": None}, "give model and engine.image, or a targetRef"),
        ({"targetRef": {"kind": "Deployment", "name": "a"}}, "leave out replicas, gpus"),
        ({"gpus": 1, "targetRef": {"kind": "DaemonSet", "name": "a"}}, "spec.targetRef.kind: Unsupported"),
    ],
)
def test_a_senseless_spec_is_refused(system, dry_run, nonsense, message):
    cache = system.example("smollm.yaml")[0]
    cache["spec"] |= nonsense
    with pytest.raises(CommandError, match=message):
        dry_run(cache)


def test_the_examples_are_accepted_and_get_their_defaults(system, dry_run):
    least = system.example("smollm.yaml")[0]
    assert dry_run(least)["spec"]["transport"] == "auto"
    least["spec"]["autotune"] = False  # what kubectl makes of an unquoted Off
    assert dry_run(least)["spec"]["autotune"] is False
    assert dry_run(system.example("production.yaml")[0])["spec"]["components"][0]["engine"] == "auto"
    pipeline, turns = system.example("residency.yaml")
    assert dry_run(pipeline)["spec"]["residency"]["promotion"] is True
    turns["spec"]["engine"] = VLLM
    turns["spec"]["residency"]["gpuMemory"] = 20 << 30
    assert dry_run(turns)["spec"]["components"][0]["tier"] == "GPU"


@pytest.mark.parametrize("name", ["vllm", "vllm-plugin"])
@pytest.mark.parametrize(
    "spec",
    [
        {"gpus": 0},
        {"components": DRAFT, "warmup": {"function": "a:b"}, "residency": {"idleSeconds": 60}},
        {"nodes": 2},
    ],
)
def test_vllm_takes_what_our_keeper_can_do(system, dry_run, name, spec):
    cache = system.example("vllm-cache.yaml")[0]
    cache["spec"] |= spec
    cache["spec"]["engine"]["name"] = name
    assert dry_run(cache)["spec"]["engine"]["name"] == name


@pytest.mark.parametrize(
    ("name", "launcher"),
    [("vllm-cache.yaml", "run"), ("sglang.yaml", "launch"), ("vllm-two-nodes.yaml", "launch")],
)
def test_an_engines_example_is_accepted_and_its_pods_get_the_launcher(namespace, name, launcher):
    cluster = namespace("baseline")
    cache, workload, _ = cluster.example(name)
    cache["spec"]["replicas"] = 0
    cluster.apply(cache)
    template = workload["spec"].get("template") or workload["spec"]["leaderWorkerTemplate"]["workerTemplate"]
    labels = {**template["metadata"]["labels"], "leaderworkerset.sigs.k8s.io/name": "any"}
    made = pod(labels, **template["spec"])
    made["metadata"]["annotations"] = template["metadata"].get("annotations", {})
    body = json.dumps(made)
    admitted = json.loads(cluster.kubectl("create", "--dry-run=server", "-ojson", "-f-", stdin=body))
    (engine,) = admitted["spec"]["containers"]
    assert f"weightcache_daemon {launcher}" in " ".join([*engine["command"], *engine["args"]])


def test_only_labelled_pods_are_changed(dry_run):
    assert "readinessGates" in dry_run(pod({"weightcache.io/cache": "a"}))["spec"]
    assert "readinessGates" not in dry_run(pod({"app": "a"}))["spec"]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (pod({"weightcache.io/cache": "a"}, nodeName="somewhere"), "remove nodeName"),
        (pod({"weightcache.io/cache": "auto"}), "needs a Deployment, a StatefulSet"),
        (pod({"weightcache.io/cache": "Not_A_Name"}), "must name a WeightCache"),
    ],
)
def test_a_pod_that_could_never_be_bound_is_refused(dry_run, body, message):
    with pytest.raises(CommandError, match=message):
        dry_run(body)


def test_a_copy_of_a_wired_pod_is_admitted_as_it_is(dry_run):
    two = [{"name": name, "image": "any"} for name in ("main", "second")]
    once = dry_run(pod({"weightcache.io/cache": "a"}, containers=two))
    del once["metadata"]["uid"]
    assert dry_run(once)["spec"] == once["spec"]
    for container in once["spec"]["containers"]:
        assert "WEIGHTCACHE_SOCKET_DIR" in [variable["name"] for variable in container["env"]]


def test_a_caches_placement_cannot_change(namespace):
    cluster = namespace("restricted")
    cache = cluster.example("smollm.yaml")[0]
    cache["spec"]["placement"] = "Sidecar"
    cluster.apply(cache)
    with pytest.raises(CommandError, match=r"spec.placement.*make another WeightCache"):
        change(cluster, "weightcache/smollm", placement="Pod")


def test_the_operators_image_has_no_torch(system):
    find = "import importlib.util as u; print(bool(u.find_spec('kopf')), bool(u.find_spec('torch')))"
    assert system.execute("deployment/weightcache-controller", "python3", "-c", find) == "True False\n"
