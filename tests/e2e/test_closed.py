"""What other pods get from a keeper, and what an uninstall leaves on the nodes."""

import json

from tests.e2e.images import STAND_IN_GPU
from tests.e2e.objects import (
    CONTROLLERS,
    DAEMONS,
    IDLE,
    await_reason,
    await_row,
    bare_pod,
    group_member,
    hurry,
    name_of,
    never_unready,
    pod_spec,
    serving,
    tiny_example,
    volumes,
)
from tests.support.policies import is_open
from tools.sandbox.cluster import until

ASK = """
import grpc, json, sys
from weightcache.protocol import services, tls

def code(method, port):
    address, own = f"{sys.argv[1]}:{port}", tls.Identity.own()
    channel = grpc.insecure_channel(address)
    if own and port == 7480:
        channel = grpc.secure_channel(address, grpc.ssl_channel_credentials(*own.parts), tls.TLS_OPTIONS)
    try:
        method.on(channel)(method.request(), timeout=60)
    except grpc.RpcError as error:
        return error.code().name
    return "OK"

calls = (services.GET_STATUS, 7480), (services.GET_STATUS, 7482), (services.CHECK_HEALTH, 7482)
print(json.dumps([code(*call) for call in calls]))
"""


def test_only_a_caches_own_keepers_get_its_status_and_a_lost_secret_is_made_again(models):
    cluster = models("restricted", "a.safetensors")
    cache, deployment = tiny_example(cluster, replicas=2)
    cluster.apply(cache, deployment, tiny_example(cluster)[0] | {"metadata": {"name": "other"}})
    (engine,) = serving(cluster)
    await_row(cluster, "2/2", "1/1", "Ready")
    cluster.wait("--for=condition=Ready", "weightcache/other")
    address = cluster.get("pod", "smollm-daemon-0")["status"]["podIP"]

    def ask(pod):
        return json.loads(cluster.execute(pod, "python3", "-c", ASK, address))

    assert ask("smollm-daemon-1") == ["OK", "UNIMPLEMENTED", "OK"]
    assert ask("other-daemon-0") == ask(name_of(engine)) == ["UNAVAILABLE", "UNIMPLEMENTED", "OK"]

    cluster.kubectl("delete", "secrets", "-l", "weightcache.io/owner=other")
    cluster.execute("other-daemon-0", "sh", "-c", "(sleep 1; kill 1) >/dev/null 2>&1 </dev/null &")
    until(lambda: len(cluster.get("secrets")["items"]) == 2, "the Secret")
    until(lambda: "Loading" in cluster.kubectl("logs", "other-daemon-0", "--previous"), "the restart")
    cluster.wait("--for=condition=Ready", "pod/other-daemon-0", "weightcache/other")


def test_engines_serve_through_the_loss_of_the_signing_key_and_new_keys_mend_the_cache(system, models):
    cluster = models("restricted", "a.safetensors")
    cluster.apply(*tiny_example(cluster))
    (engine,) = serving(cluster)
    system.kubectl("delete", "secret", "weightcache-authority")
    system.kubectl("delete", "pod", "-l", CONTROLLERS)
    await_reason(cluster, "smollm", "Ready", "KeeperUnreachable")
    assert never_unready(cluster, engine)
    cluster.kubectl("delete", "secrets", "-l", "weightcache.io/role=tls")
    cluster.kubectl("delete", "pods", "-l", DAEMONS, "--wait=false")
    serving(cluster, other_than=[engine])


def test_pods_that_span_nodes_have_network_policies_until_they_go_or_the_user_has_one(models):
    """The image has no vLLM, so the keepers only fail. The local cluster enforces no policy."""
    cluster = models("restricted", "a.safetensors")
    cache, deployment = tiny_example(cluster, nodes=2)
    cache["spec"]["engine"]["name"] = "vllm"
    cluster.apply(cache)
    until(lambda: len(cluster.pods(DAEMONS)) == 2, "the follower")

    def policies():
        return cluster.get("networkpolicies", "-l", "weightcache.io/role")["items"]

    def selected(policy):
        labels = policy["spec"]["podSelector"]["matchLabels"]
        return [*map(name_of, cluster.pods(",".join(f"{name}={value}" for name, value in labels.items())))]

    (daemons,) = policies()
    assert selected(daemons) == ["smollm-daemon-0", "smollm-daemon-0-node-1"]

    pod_spec(deployment)["containers"][0]["command"] = ["vllm", "serve", "/models/a.safetensors"]
    cluster.apply(group_member(1, pod_spec(deployment), {"weightcache.io/cache": "smollm"}))
    (engines,) = until(lambda: [each for each in policies() if each != daemons], "the engine's policy")
    assert selected(engines) == ["member-1"]
    assert [is_open(engines, port) for port in (8000, 5600, 29501, 40000)] == [True, True, False, False]

    kind = {"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy"}
    cluster.apply({**kind, "metadata": {"name": "deny"}, "spec": {"podSelector": {}}})
    cluster.kubectl("annotate", "pod", "member-1", "seen=yes")  # spares the wait for the operator's next look
    until(lambda: policies() == [daemons], "the engine's policy to give way")
    cluster.kubectl("delete", "networkpolicy", "deny")
    cluster.kubectl("annotate", "pod", "member-1", "seen-")
    until(lambda: len(policies()) == 2, "its return")
    cluster.kubectl("delete", "weightcache/smollm", "pod/member-1")
    until(lambda: not policies(), "the policies to go")


def test_an_uninstall_straight_after_the_caches_deletion_leaves_no_folder(
    system, reinstall, models, workers, deleted
):
    cluster = models("restricted", "a.safetensors")
    cache, deployment = tiny_example(cluster)
    # An engine that is slow to stop keeps the volume until well after the uninstall has begun.
    pod_spec(deployment)["containers"][0]["lifecycle"] = {"preStop": {"sleep": {"seconds": 15}}}
    cluster.apply(cache, deployment)
    serving(cluster)
    cluster.enforce("privileged")
    viewer = {
        "name": "viewer",
        "image": cluster.image_prefix + STAND_IN_GPU.name,
        "command": IDLE,
        "volumeMounts": [{"name": "lib", "mountPath": "/node", "readOnly": True}],
    }
    spec = {"containers": [viewer], "volumes": [{"name": "lib", "hostPath": {"path": "/var/lib"}}]}
    cluster.apply(*(bare_pod(node, {**spec, "nodeName": node}, {"app": "viewer"}) for node in workers))
    cluster.wait("--for=condition=Ready", "pod", "-l", "app=viewer")

    def has_folder():
        return {"weightcache" in cluster.execute(node, "ls", "/node").split() for node in workers}

    assert has_folder() == {True}
    until(lambda: all(hurry(system, name) for name in deleted), "the caches of earlier tests to go")
    cluster.kubectl("delete", "weightcaches", "--all")
    system.run("helm", "uninstall", "weightcache", "--wait")
    assert (has_folder(), volumes(cluster)) == ({False}, [])
    until(
        lambda: not system.get("pods,jobs,roles,rolebindings")["items"], "the uninstall's own objects to go"
    )
