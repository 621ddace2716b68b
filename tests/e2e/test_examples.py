"""The manual's YAML, helm and kubectl, and deploy/examples, put to a real API server and webhook."""

import json

import pytest
import yaml

from tests.docs.pages import BLOCKS, commands, find
from tests.e2e.objects import GATE, pod_spec, serving, tiny_example
from tests.support import platforms
from tools.sandbox import ROOT
from weightcache_operator.api.names import SET_LABEL, WORKER_LABEL

DRY_RUN = "--dry-run=server"
READERS = ("exec", "get", "wait")
# The cluster lacks these CRDs. A LeaderWorkerSet's pods are tried all the same.
UNKNOWN_KIND, UNKNOWN_FILE = "LeaderWorkerSet", "deploy/manifests/cert-manager.yaml"


def yaml_examples():
    texts = {str(block): block.text for block in BLOCKS if block.language == "yaml"}
    texts |= {path.name: path.read_text() for path in sorted((ROOT / "deploy/examples").glob("*.yaml"))}
    return {where: list(map(whole, yaml.safe_load_all(text))) for where, text in texts.items()}


def whole(body):
    """A fragment of a spec goes into the README's WeightCache, with an engine that takes any field."""
    if "kind" in body:
        return body
    cache = yaml.safe_load(find("README.md", "kind: WeightCache").text)
    cache["spec"]["engine"] = dict(name="transformers", image="example.invalid/engine")
    return cache | {"spec": cache["spec"] | body.get("spec", body)}


def pod_of(body):
    spec = body.get("spec", {})
    template = spec.get("template") or spec.get("leaderWorkerTemplate", {}).get("workerTemplate")
    if not template:
        return None
    metadata = {"name": "engine", **template["metadata"]}
    if body["kind"] == UNKNOWN_KIND:  # as its controller would
        metadata["labels"] = metadata["labels"] | {SET_LABEL: body["metadata"]["name"], WORKER_LABEL: "0"}
    else:
        metadata["labels"] = metadata["labels"] | {"pod-template-hash": "1"}
        owner = {"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": f"{body['metadata']['name']}-1"}
        metadata["ownerReferences"] = [{**owner, "uid": "1", "controller": True}]
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": template["spec"]}


def test_every_yaml_example_is_accepted_and_its_engine_pods_are_wired(namespace):
    cluster, wired = namespace("privileged"), 0

    def dry_run(*bodies):
        flags = DRY_RUN, "--validate=strict", "-ojson", "-f-"
        return cluster.kubectl("create", *flags, stdin=yaml.safe_dump_all(bodies))

    for where, bodies in yaml_examples().items():
        print(where)
        dry_run(*(body for body in bodies if body["kind"] != UNKNOWN_KIND))
        for pod in filter(None, map(pod_of, bodies)):
            # The webhook reads the cache, so that must exist. With no replica, nothing starts.
            for cache in (body for body in bodies if body["kind"] == "WeightCache"):
                cluster.apply(cache | {"spec": cache["spec"] | {"replicas": 0}})
                assert pod["metadata"]["labels"]["weightcache.io/cache"] == cache["metadata"]["name"]
            admitted = json.loads(dry_run(pod))
            assert admitted["spec"]["readinessGates"] == [{"conditionType": GATE}]
            cluster.kubectl("delete", "weightcaches", "--all")
            wired += 1
    assert wired


def test_the_pods_of_each_platforms_example_are_wired(namespace):
    cluster = namespace("baseline")
    cluster.kubectl("create", "serviceaccount", "models")
    for platform in (
        platforms.kserve,
        platforms.inference_service,
        platforms.production_stack,
        platforms.llm_d,
    ):
        (template := platform())["spec"].pop("runtimeClassName", None)  # the cluster has none
        pod = pod_of({"kind": "Deployment", "metadata": {"name": "qwen"}, "spec": {"template": template}})
        admitted = json.loads(cluster.kubectl("create", DRY_RUN, "-ojson", "-f-", stdin=json.dumps(pod)))
        assert admitted["metadata"]["annotations"]["weightcache.io/engine"] == "vllm"


def test_every_command_that_writes_passes_a_dry_run(system, namespace):
    cluster = namespace("restricted")
    cluster.apply(tiny_example(cluster, replicas=0)[0])  # for the uninstall to find
    found = [words for _, words in commands("helm", "kubectl") if words[1] not in READERS]
    assert found
    for program, *words in found:
        if UNKNOWN_FILE not in words:
            paths = [str(ROOT / word) if "/" in word and (ROOT / word).exists() else word for word in words]
            # helm's uninstall has only the plain flag.
            system.run(program, *paths, "--dry-run" if words[0] == "uninstall" else DRY_RUN)


@pytest.fixture
def with_a_cache(models):
    cluster = models("restricted", "a.safetensors")
    cache, deployment = tiny_example(cluster)
    pod_spec(deployment)["containers"][0]["image"] = cache["spec"]["engine"]["image"]
    cluster.apply(cache, deployment)
    serving(cluster)
    return cluster


def test_every_command_that_reads_works_and_prints_the_columns_shown(with_a_cache):
    found = [(block, words) for block, words in commands("kubectl") if words[1] in READERS]
    assert found
    for block, words in found:
        said = with_a_cache.run(*words)
        if block.language == "console":
            assert said.splitlines()[0].split() == block.lines[1].split()
