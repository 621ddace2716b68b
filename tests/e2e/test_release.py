"""The chart and the plain manifests: upgrade, a list of namespaces, rights, uninstall and install."""

import json
import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest

from tests.e2e.objects import (
    CONTROLLERS,
    DAEMONS,
    attached_weights,
    await_reason,
    hurry,
    name_of,
    never_unready,
    serving,
    tiny_example,
    uid_of,
    volumes,
    weights_of,
)
from tools.sandbox import ROOT, programs
from tools.sandbox.cluster import CommandError, until

MANIFESTS = str(ROOT / "deploy/manifests")
OWN_CERTIFICATE = "weightcache-webhook-tls"


def may(system, part, verb, resource, namespace="default"):
    account = f"--as=system:serviceaccount:{system.namespace}:weightcache-{part}"
    try:
        return (
            replace(system, namespace=namespace).kubectl("auth", "can-i", verb, resource, account) == "yes\n"
        )
    except CommandError:
        return False


@pytest.mark.long
def test_no_pod_is_refused_while_the_webhook_moves_from_its_earlier_port(system, reinstall, namespace):
    system.release("webhook.port=9443")
    system.await_webhook()
    cluster = namespace("baseline")
    probe = ("run", "probe", "--image=none", "--labels=weightcache.io/cache=none", "--dry-run=server")
    with ThreadPoolExecutor() as pool:
        upgrade = pool.submit(system.release)
        while not upgrade.done():
            assert "readinessGates" in cluster.kubectl(*probe, "-oyaml")
        upgrade.result()
    (ports,) = (each["ports"] for each in system.get("endpointslices")["items"] if each["endpoints"])
    assert [each["port"] for each in ports] == [10250]


def test_with_a_list_of_namespaces_it_has_no_rights_and_no_effect_elsewhere(system, reinstall, models):
    watched, doomed, other = (models("restricted", "a.safetensors") for _ in range(3))
    system.release(f"namespaces={{{watched.namespace},{doomed.namespace}}}")
    for cluster in (other, watched, doomed):
        cluster.apply(*tiny_example(cluster))
    first = serving(watched)
    serving(doomed)
    assert "status" not in other.get("weightcache", "smollm")
    assert "readinessGates" not in serving(other)[0]["spec"]
    assert [may(system, "controller", "create", "pods", at.namespace) for at in (watched, other)] == [
        True,
        False,
    ]
    for part in ("controller", "webhook", "node-agent"):
        assert not may(system, part, "get", "secrets", watched.namespace)

    # Its rights there go with the namespace, and the volume must go all the same.
    doomed.kubectl("delete", "namespace", doomed.namespace, "--wait=false")
    until(lambda: hurry(system, doomed.namespace), "the namespace to go")
    until(lambda: not volumes(doomed), "the volume to go")
    system.kubectl("delete", "pod", "-l", CONTROLLERS)
    watched.kubectl("delete", "pod", name_of(first[0]))
    serving(watched, other_than=first)


def test_a_volume_that_was_never_bound_goes_with_its_watched_namespace(system, reinstall, namespace):
    """As when the claim is deleted first, and the volume is made again just before the rights go."""
    cluster = namespace("restricted")
    system.release(f"namespaces={{{cluster.namespace}}}")
    in_the_way = {
        "apiVersion": "v1",
        "kind": "PersistentVolumeClaim",
        "metadata": {"name": "smollm-weightcache-sockets"},
        "spec": {
            "volumeName": "none",
            "accessModes": ["ReadWriteMany"],
            "resources": {"requests": {"storage": "1Mi"}},
        },
    }
    cluster.apply(in_the_way, tiny_example(cluster)[0])
    until(lambda: [each["status"]["phase"] for each in volumes(cluster)] == ["Available"], "the volume")

    cluster.kubectl("delete", "rolebindings", "--all")
    cluster.kubectl("delete", "namespace", cluster.namespace, "--wait=false")
    until(lambda: not volumes(cluster), "the volume to go")


@pytest.fixture
def no_release(system):
    system.run("helm", "uninstall", "weightcache", "--wait")
    yield
    system.kubectl("delete", "-k", MANIFESTS, "--ignore-not-found", "--timeout=300s")
    system.install_chart()


def certify(system):
    path = f"{Path(programs.find('kubectl')).parent}:{system.env['PATH']}"
    env = system.env | {"KUBECONFIG": str(system.kubeconfig), "PATH": path}
    done = subprocess.run([*system.launcher, f"{MANIFESTS}/certificate.sh"], env=env, capture_output=True)
    if done.returncode:
        raise CommandError(done.stderr.decode())


def remove(system, what, path):
    system.kubectl("patch", what, "--type=json", "-p", json.dumps([{"op": "remove", "path": path}]))


def apply_manifests_and_certify_twice(system):
    with pytest.raises(CommandError, match="not found"):
        certify(system)
    assert OWN_CERTIFICATE not in system.kubectl("get", "secrets")

    system.kubectl("apply", "--server-side", "-f", str(ROOT / "deploy/crd.yaml"))
    system.kubectl("apply", "-k", MANIFESTS)
    certify(system)
    made, hooks = system.get("secret", OWN_CERTIFICATE), "mutatingwebhookconfiguration/weightcache-webhook"
    remove(system, hooks, "/webhooks/0/clientConfig/caBundle")
    certify(system)
    assert system.get("secret", OWN_CERTIFICATE) == made
    assert system.get(hooks)["webhooks"][0]["clientConfig"]["caBundle"] == made["data"]["ca.crt"]


def test_engines_serve_through_an_upgrade_and_an_uninstall_and_the_plain_manifests_take_over(
    system, reinstall, models, request
):
    cluster = models("restricted", "a.safetensors")
    cluster.apply(*tiny_example(cluster))
    (engine,), (daemon,) = serving(cluster), cluster.pods(DAEMONS)
    certificate = system.get("secret", "weightcache-webhook")["data"]
    assert system.get("pdb", "weightcache-webhook")["status"]["disruptionsAllowed"] == 1

    system.release("image.tag=next")
    until(
        lambda: [pod["spec"]["containers"][0]["image"][-4:] for pod in system.pods(CONTROLLERS)] == ["next"],
        "it",
    )
    cluster.kubectl("scale", "deployment/smollm", "--replicas=2")
    (new,) = (pod for pod in serving(cluster, 2) if uid_of(pod) != uid_of(engine))
    assert new["spec"]["initContainers"][0]["image"].endswith(":next")
    assert attached_weights(cluster, new) == weights_of("a.safetensors")
    assert never_unready(cluster, engine)
    assert list(map(uid_of, cluster.pods(DAEMONS))) == [uid_of(daemon)]
    assert system.get("secret", "weightcache-webhook")["data"] == certificate

    if system.image_prefix:
        pytest.skip("the plain manifests name the image without a prefix")
    request.getfixturevalue("no_release")
    left = system.kubectl("get", "deployments,clusterroles,mutatingwebhookconfigurations", "-o", "name")
    assert "weightcache" not in left
    assert attached_weights(cluster, engine) == weights_of("a.safetensors")

    apply_manifests_and_certify_twice(system)
    cluster.await_webhook()
    cluster.kubectl("scale", "deployment/smollm", "--replicas=3")
    serving(cluster, 3)
    await_reason(cluster, "smollm", "Ready", "Ready")
    assert never_unready(cluster, engine)
    assert list(map(uid_of, cluster.pods(DAEMONS))) == [uid_of(daemon)]

    remove(system, f"secret/{OWN_CERTIFICATE}", "/data/ca.crt")
    with pytest.raises(CommandError, match=r"has no ca\.crt"):
        certify(system)
    system.kubectl("delete", "-k", MANIFESTS, "--timeout=300s")
    assert name_of(cluster.get("weightcache", "smollm")) == "smollm"
