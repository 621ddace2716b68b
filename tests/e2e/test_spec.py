"""The spec's fields on real pods, and what a cache's author cannot reach."""

import json

from tests.e2e.images import STAND_IN_GPU
from tests.e2e.objects import (
    DAEMONS,
    IDLE,
    attached_weights,
    await_cause,
    await_event,
    await_reason,
    bare_pod,
    change,
    name_of,
    node_of,
    pod_spec,
    program,
    serving,
    tiny_example,
    weights_of,
)
from tools.sandbox.cluster import until
from tools.sandbox.images import ENGINE


def test_a_private_hub_model_is_fetched_at_its_revision_and_only_once(models, workers):
    cluster = models("baseline", "a.safetensors")
    hub = {"name": "hub", "image": cluster.image_prefix + STAND_IN_GPU.name, "command": program("hub.py")}
    hub["readinessProbe"] = {"tcpSocket": {"port": 8000}, "periodSeconds": 1}
    cluster.apply(bare_pod("hub", {"containers": [hub]}, {"app": "hub"}))
    address = cluster.ready_pod("app=hub")["status"]["podIP"]
    template = {
        "env": [{"name": "HF_ENDPOINT", "value": f"http://{address}:8000"}],
        "nodeSelector": {"kubernetes.io/hostname": workers[-1]},  # each node has its own copy of the claim
    }
    # The image has no hub client of its own.
    cache, deployment = tiny_example(cluster, model="hf://team/private@v2", podTemplate=template)
    cluster.apply(cache, deployment)
    assert "hub.tokenSecret" in await_reason(cluster, "smollm", "Ready", "ModelNotFound")["message"]

    cluster.kubectl("create", "secret", "generic", "hub", "--from-literal=token=open-sesame")
    change(cluster, "weightcache/smollm", hub={"tokenSecret": {"name": "hub"}, "downloadClaim": "models"})
    first = serving(cluster)
    cluster.kubectl("delete", "pod", "-l", DAEMONS)
    (engine,) = serving(cluster, other_than=first)
    await_reason(cluster, "smollm", "Ready", "Ready")
    assert cluster.get("weightcache", "smollm")["status"]["resolved"]["revision"] == "b" * 40
    read = "import weightcache; print(bytes(weightcache.attach().tensors['weight']))"
    assert cluster.execute(name_of(engine), "python3", "-c", read) == "b'bbbb'\n"
    assert cluster.kubectl("logs", "hub").count("GET /team/private/resolve/") == 1
    assert "open-sesame" not in cluster.kubectl("get", "pods,weightcaches", "-l", "app!=hub", "-o", "yaml")


def test_components_arguments_and_the_template_reach_the_keeper_and_status_shows_them(models, workers):
    odd = "$(HOME); `id` --x=y.safetensors"
    cluster = models("restricted", "a.safetensors", odd)
    template = {
        "labels": {"team": "a"},
        "nodeSelector": {"kubernetes.io/hostname": workers[-1]},
        "tolerations": [{"key": "special", "operator": "Exists"}],
        "imagePullSecrets": [{"name": "pull"}],
        "resources": {"limits": {"memory": "200Mi"}},
        "volumes": [{"name": "extra", "persistentVolumeClaim": {"claimName": "models"}}],
        "volumeMounts": [{"name": "extra", "mountPath": "/extra"}],
    }
    draft = {
        "name": "draft",
        "model": f"/extra/{odd}",
        "engine": "safetensors",
        "args": ["--writable=weight"],
    }
    cache, deployment = tiny_example(cluster, components=[draft], podTemplate=template)
    # Two engine containers, one of which has a PYTHONPATH from its image, and a third that is left alone.
    (main,) = pod_spec(deployment)["containers"]
    others = [
        {**main, "name": name, "image": cache["spec"]["engine"]["image"], "ports": []} for name in ("b", "c")
    ]
    pod_spec(deployment)["containers"] += others
    deployment["spec"]["template"]["metadata"]["annotations"] = {"weightcache.io/containers": "engine,b"}
    cluster.apply(cache, deployment)
    (engine,), (daemon,) = serving(cluster), cluster.pods(f"{DAEMONS},team=a")

    use = "import weightcache as w; print(w.attach(component='draft').tensors['weight'].add_(1).tolist())"
    assert json.loads(cluster.execute(name_of(engine), "python3", "-c", use)) == [
        1 + at for at in weights_of(odd)
    ]
    find = "import sys; print('/opt/stand-in' in sys.path, '/weightcache/common' in sys.path)"
    found = [
        cluster.kubectl("exec", name_of(engine), "-c", name, "--", "python3", "-c", find) for name in "bc"
    ]
    assert found == ["True True\n", "True False\n"]

    # The next pod gets that PYTHONPATH from the status, and needs no init container to find it.
    cluster.wait("--for=jsonpath={.status.resolved.pythonPath}=/opt/stand-in", "weightcache/smollm")
    cluster.kubectl("delete", "pod", name_of(engine))
    (engine,) = serving(cluster, other_than=[engine])
    assert [each["name"] for each in engine["spec"]["initContainers"]] == ["weightcache-packages"]
    assert cluster.kubectl("exec", name_of(engine), "-c", "b", "--", "python3", "-c", find) == "True True\n"

    assert cluster.execute(name_of(daemon), "id", "-u") == "65532\n"
    assert daemon["spec"]["imagePullSecrets"] == template["imagePullSecrets"]
    assert daemon["spec"]["tolerations"][0] == template["tolerations"][0]
    assert daemon["spec"]["containers"][0]["resources"]["limits"] == {"memory": "200Mi"}

    cluster.wait(
        f"--for=jsonpath={{.status.replicaStatuses[0].engines[0]}}={name_of(engine)}", "weightcache/smollm"
    )
    cache = cluster.get("weightcache", "smollm")
    (replica,) = cache["status"]["replicaStatuses"]
    own = json.loads(
        cluster.execute(name_of(daemon), "python3", "-m", "weightcache_daemon", "status", "--json")
    )
    assert cache["status"]["observedGeneration"] == cache["metadata"]["generation"]
    assert (replica["node"], replica["stage"], replica["engines"]) == (
        workers[-1],
        "Ready",
        [name_of(engine)],
    )
    assert replica["digest"] == own["shards"][0]["digest"] != own["shards"][1]["digest"]
    assert replica["bytes"] == sum(shard["resident_bytes"] for shard in own["shards"]) > 0


def test_a_cache_gives_its_author_no_host_folder_and_no_other_namespaces_socket(models, namespace):
    theirs = models("restricted", "a.safetensors")
    cache, deployment = tiny_example(theirs)
    theirs.apply(cache, deployment)
    (engine,) = serving(theirs)
    claim = theirs.get("pvc", "smollm-weightcache-sockets")

    ours = namespace("baseline")
    ours.apply({**claim, "metadata": {"name": "borrowed"}, "status": {}})
    await_event(ours, "pvc/borrowed", "already bound to a different claim")
    assert ours.get("pvc", "borrowed")["status"]["phase"] == "Pending"

    cache["spec"] |= {
        "model": "/none",
        "podTemplate": {"volumes": [{"name": "host", "hostPath": {"path": "/tmp"}}]},
    }
    ours.apply(cache)
    assert "hostPath volumes" in await_cause(ours, "smollm", "Scheduled", "CreateRefused")

    # The same name, on the same node, is another folder.
    change(
        ours,
        "weightcache/smollm",
        podTemplate={"volumes": None, "nodeSelector": engine["spec"]["nodeSelector"]},
    )
    idle = {"containers": [{"name": "main", "image": ours.image_prefix + ENGINE.name, "command": IDLE}]}
    ours.apply(bare_pod("neighbour", idle, {"weightcache.io/cache": "smollm"}))
    folder = engine["metadata"]["annotations"]["weightcache.io/replica"]
    listed = until(lambda: ours.execute("neighbour", "ls", "/run/weightcache"), "the neighbour")
    assert node_of(ours.get("pod", "neighbour")) == node_of(engine)
    assert folder in theirs.execute(name_of(engine), "ls", "/run/weightcache")
    assert folder not in listed


def test_our_containers_run_as_a_user_that_openshift_would_allow(models):
    """The annotations and the engine's user stand in for OpenShift's admission."""
    cluster, uid = models("restricted", "a.safetensors"), 1000680000
    cluster.kubectl("annotate", "namespace", cluster.namespace, f"openshift.io/sa.scc.uid-range={uid}/10000")
    cache, deployment = tiny_example(cluster)
    deployment["spec"]["template"]["metadata"]["annotations"] = {"openshift.io/scc": "restricted-v2"}
    pod_spec(deployment)["containers"][0].setdefault("securityContext", {})["runAsUser"] = uid
    cluster.apply(cache, deployment)
    (engine,), (daemon,) = serving(cluster), cluster.pods(DAEMONS)
    specs = (engine["spec"], daemon["spec"])
    containers = [each for spec in specs for each in (*spec.get("initContainers", ()), *spec["containers"])]
    assert {each["securityContext"]["runAsUser"] for each in containers} == {uid}
    assert attached_weights(cluster, engine) == weights_of("a.safetensors")
