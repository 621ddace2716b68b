"""A cache whose model is in an image, which the kubelet pulls from a real registry."""

import pytest

from tests.e2e.images import STAND_IN_GPU
from tests.e2e.objects import (
    await_reason,
    change,
    daemon_set,
    name_of,
    serving,
    tiny_example,
    with_host_paths,
)
from tests.e2e.test_vllm import answer, attached_cores, example  # noqa: F401
from tests.e2e.wheels import await_build
from tests.support import registry
from tools.sandbox.cluster import until

pytestmark = pytest.mark.timeout(1800)

ADDRESS = "127.0.0.1:5000"  # each node's own, where containerd allows plain HTTP
URL = f"oci://{ADDRESS}/model"


@pytest.fixture
def has_image_volumes(request, local):
    return request.config.getoption("cluster") == "local-with-image-volumes"


def serve_on_each_node(cluster, folder):
    command = registry.command(folder, ADDRESS)
    volumes, container = with_host_paths({at: at for at in (command[0], str(folder))}, {}, is_read_only=False)
    container |= {"name": "registry", "image": STAND_IN_GPU.name, "command": command}
    cluster.apply(
        daemon_set("registry", {"hostNetwork": True, "containers": [container], "volumes": volumes})
    )
    cluster.kubectl("rollout", "status", "daemonset/registry", "--timeout=300s")


def test_a_cluster_with_no_image_volumes_is_named(has_image_volumes, namespace):
    if has_image_volumes:
        pytest.skip("this cluster has them")
    cluster = namespace("restricted")
    cluster.apply(tiny_example(cluster, model=f"{URL}:v1")[0])
    assert f"{URL}:v1 is not mounted" in await_reason(cluster, "smollm", "Ready", "NoImageVolumes")["message"]


@pytest.mark.long
def test_vllm_names_an_image_and_each_mistake_has_its_own_message(has_image_volumes, example, tmp_path):  # noqa: F811
    if not has_image_volumes:
        pytest.skip("needs --cluster=local-with-image-volumes")
    cluster, cache, deployment = example
    (folder := tmp_path / "registry").mkdir()
    registry.push(folder, {"v1": {"models": tmp_path / "model"}, "astray": {"other": tmp_path / "model"}})
    serve_on_each_node(cluster, folder)
    login = f"--docker-username={registry.USER}", f"--docker-password={registry.PASSWORD}"
    cluster.kubectl("create", "secret", "docker-registry", "login", f"--docker-server={ADDRESS}", *login)

    def await_message(reason, words):
        until(lambda: words in await_reason(cluster, "smollm", "Ready", reason)["message"], words)

    cache["spec"]["model"] = f"{URL}:absent"
    cluster.apply(cache)
    await_message("ErrImagePull", "no basic auth credentials")
    change(cluster, "weightcache/smollm", podTemplate={"imagePullSecrets": [{"name": "login"}]})
    await_message("ErrImagePull", "model:absent: not found")
    change(cluster, "weightcache/smollm", model=f"{URL}:astray")
    await_message("ModelNotFound", f"{URL}:astray has no folder /models")
    change(cluster, "weightcache/smollm", model=f"{URL}:v1")
    await_build(cluster)

    (container,) = deployment["spec"]["template"]["spec"]["containers"]
    container["args"][0] = f"{URL}:v1"
    cluster.apply(deployment)
    (engine,) = serving(cluster)
    assert (len(answer(cluster, engine)["tokens"]), len(attached_cores(cluster, engine))) == (8, 1)
    assert f'"id":"{URL}:v1"' in cluster.execute(name_of(engine), "wget", "-qO-", "127.0.0.1:8000/v1/models")
