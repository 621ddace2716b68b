"""With default values, on a cluster whose API server has image volumes and one of whose runtimes has not."""

import json

import pytest

from tests.e2e.objects import (
    DAEMONS,
    attached_weights,
    await_event,
    await_pod,
    change,
    name_of,
    node_of,
    pod_spec,
    serving,
    tiny_example,
    weights_of,
)
from tools.sandbox.cluster import CommandError, until
from weightcache_operator.pods import volume_trial
from weightcache_operator.pods.packages import has_image_volume

pytestmark = pytest.mark.long

NEW, OLD = "node1", "node2"
NO_IMAGES = "!has(object.spec.volumes) || object.spec.volumes.all(each, !has(each.image))"


@pytest.fixture
def cluster(request, models):
    if request.config.getoption("cluster") != "local-with-mixed-runtimes":
        pytest.skip("needs --cluster=local-with-mixed-runtimes")
    return models("restricted", "a.safetensors")


def on(node):
    return {"nodeSelector": {"kubernetes.io/hostname": node}}


def await_verdict(cluster, works):
    def said():
        return cluster.get("weightcache", "smollm").get("status", {}).get("resolved", {}).get("imageVolumes")

    until(lambda: said() is works, f"imageVolumes to be {works}")


def note_on(cluster, node):
    def note(pod):
        return node_of(pod) == node and pod["metadata"]["annotations"].get(volume_trial.ANNOTATION)

    return note(await_pod(cluster, DAEMONS, note))


def replaced(cluster):
    """The successor of the one engine pod."""
    (old,) = serving(cluster)
    cluster.kubectl("delete", "pod", name_of(old))
    (new,) = serving(cluster, other_than=[old])
    assert attached_weights(cluster, new) == weights_of("a.safetensors")
    return new


def test_a_successor_mounts_the_packages_and_one_that_must_go_to_an_old_runtime_copies_them(cluster):
    cache, deployment = tiny_example(cluster, podTemplate=on(NEW))
    cluster.kubectl("create", "configmap", "settings", "--from-literal=COLOUR=red")
    # This one has the daemon's image, and so a PYTHONPATH that must be kept.
    alike = {"name": "alike", "image": cache["spec"]["engine"]["image"]}
    alike["envFrom"] = [{"configMapRef": {"name": "settings"}}]
    pod_spec(deployment)["containers"].append(pod_spec(deployment)["containers"][0] | alike)
    cluster.apply(cache, deployment)
    await_verdict(cluster, True)
    assert cluster.pods(volume_trial.LABEL) == []
    # The webhook may see that verdict a moment after us.
    until(lambda: "initContainers" not in replaced(cluster)["spec"], "a successor that copies nothing")
    (engine,) = serving(cluster)
    assert has_image_volume(engine["spec"])
    show_path = ["python3", "-c", "import sys; print(sys.path)"]
    assert "/opt/stand-in" in cluster.kubectl("exec", name_of(engine), "-c", "alike", "--", *show_path)

    # It is admitted on the first node's verdict, before its own replica exists.
    pod_spec(deployment)["containers"].pop()
    deployment["metadata"]["name"] = "elsewhere"
    deployment["spec"]["selector"]["matchLabels"]["app"] = "elsewhere"
    deployment["spec"]["template"]["metadata"]["labels"]["app"] = "elsewhere"
    pod_spec(deployment).update(on(OLD))
    cluster.apply(deployment)
    guessed = await_pod(cluster, "app=elsewhere", lambda pod: has_image_volume(pod["spec"]))
    change(cluster, "weightcache/smollm", podTemplate=on(OLD))
    assert note_on(cluster, OLD).startswith("its trial failed: ")
    await_event(cluster, f"pod/{name_of(guessed)}", "an image volume, which fails beside")
    moved = cluster.ready_pod("app=elsewhere")
    assert (node_of(moved), has_image_volume(moved["spec"])) == (OLD, False)
    assert attached_weights(cluster, moved) == weights_of("a.safetensors")


def test_a_namespace_whose_policy_forbids_them_keeps_its_copies(cluster, request):
    header = {"apiVersion": "admissionregistration.k8s.io/v1", "metadata": {"name": cluster.namespace}}
    rule = {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods"]}
    here = {"matchLabels": {"kubernetes.io/metadata.name": cluster.namespace}}
    policy = {
        "matchConstraints": {"resourceRules": [rule], "namespaceSelector": here},
        "validations": [{"expression": NO_IMAGES, "message": "no such volumes here"}],
    }
    binding = {"policyName": cluster.namespace, "validationActions": ["Deny"]}
    for kind, spec in {
        "ValidatingAdmissionPolicy": policy,
        "ValidatingAdmissionPolicyBinding": binding,
    }.items():
        cluster.apply({**header, "kind": kind, "spec": spec})
        request.addfinalizer(lambda at=kind: cluster.kubectl("delete", at, cluster.namespace))
    daemon = {
        "metadata": {"name": "a", "namespace": cluster.namespace, "uid": "a"},
        "spec": {"containers": [{}]},
    }
    probe = json.dumps(volume_trial.trial_pod(daemon, "none"))

    def is_refused():
        try:
            cluster.kubectl("create", "--dry-run=server", "-f", "-", stdin=probe)
        except CommandError as error:
            return "no such volumes here" in str(error)
        return False

    until(is_refused, "the policy to hold")
    cluster.apply(*tiny_example(cluster, podTemplate=on(NEW)))
    assert "no such volumes here" in note_on(cluster, NEW)
    await_verdict(cluster, False)
    assert not has_image_volume(replaced(cluster)["spec"])
