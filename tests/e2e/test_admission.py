"""What the API server and the webhook refuse, and what they leave alone."""

import json

import pytest

from sandbox import ROOT
from sandbox.cluster import Cluster, CommandError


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
    ("change", "message"),
    [
        ({"model": "meta-llama/Llama-3.1-8B"}, "must be hf://NAME"),
        ({"model": "pvc://Not_A_Claim/x"}, "must be hf://NAME"),
        ({"gpus": 0, "transport": "vmm"}, "need a GPU"),
        ({"gpus": 1, "transport": "memfd"}, "set gpus to 0"),
        ({"autotune": "Always"}, "spec.autotune: Unsupported value"),
        ({"autotune": True}, "spec.autotune: Unsupported value"),
        ({"warmup": {"function": "warm.py"}}, "must be MODULE:FUNCTION"),
        ({"replicas": -1}, "spec.replicas"),
        ({"engine": {"name": "transformers"}}, "spec.engine.image: Required"),
    ],
)
def test_a_senseless_spec_is_refused(system, dry_run, change, message):
    cache = system.example("smollm.yaml")[0]
    assert dry_run(cache)["spec"]["transport"] == "auto"
    cache["spec"] |= change
    with pytest.raises(CommandError, match=message):
        dry_run(cache)


def test_only_labelled_pods_are_changed(dry_run):
    assert "readinessGates" in dry_run(pod({"weightcache.io/cache": "a"}))["spec"]
    assert "readinessGates" not in dry_run(pod({"app": "a"}))["spec"]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (pod({"weightcache.io/cache": "a"}, nodeName="somewhere"), "remove nodeName"),
        (pod({"weightcache.io/cache": "Not_A_Name"}), "must name a WeightCache"),
    ],
)
def test_a_pod_that_could_never_be_bound_is_refused(dry_run, body, message):
    with pytest.raises(CommandError, match=message):
        dry_run(body)


def test_an_upgrade_keeps_the_webhooks_certificate(system, dry_run):
    before = system.get("secret", "weightcache-webhook")["data"]
    system.run("helm", "upgrade", "weightcache", str(ROOT / "charts/weightcache"), "--reuse-values")
    assert system.get("secret", "weightcache-webhook")["data"] == before
    assert "readinessGates" in dry_run(pod({"weightcache.io/cache": "a"}))["spec"]


def test_the_operators_image_has_no_torch(system):
    find = "import importlib.util as u; print(bool(u.find_spec('kopf')), bool(u.find_spec('torch')))"
    assert system.execute("deployment/weightcache-controller", "python3", "-c", find) == "True False\n"
