"""The operator's own pods on a real GPU, which NVIDIA's own runtime and device plugin hand to them."""

import re
import shutil
from importlib.util import find_spec

import psutil
import pytest

from tests.e2e import real_gpu
from tests.e2e.objects import (
    DAEMONS,
    IDLE,
    NAMESPACES,
    daemon_of,
    loads,
    name_of,
    never_unready,
    serving,
    uid_of,
)
from tests.e2e.test_gpu_routes import gpu_limits, gpu_operator  # noqa: F401
from tests.e2e.test_vllm import CONSOLE_SCRIPT, ENVIRONMENT, answer, attached_cores
from tests.e2e.wheels import await_build
from tests.vllm.architectures import deep_model
from tests.vllm.checkpoints import Case
from tools.sandbox.cluster import Cluster, until
from tools.sandbox.images import OPERATOR
from tools.sandbox.start import throwaway_cluster
from tools.sandbox.traffic import steady_requests
from weightcache_operator.pods.parts import restricted

pytestmark = [pytest.mark.gpu, pytest.mark.alone, pytest.mark.timeout(1800)]

FLAGS = ["--max-model-len=256", "--max-num-seqs=8", "--block-size=64", "-cc.mode=0"]


@pytest.fixture
def system(request):
    if not (find_spec("vllm") and all(map(shutil.which, real_gpu.PROGRAMS))):
        pytest.skip(f"needs vLLM, {', '.join(real_gpu.PROGRAMS)}")
    with throwaway_cluster([OPERATOR, real_gpu.BARE], "local-with-no-limits") as cluster:
        request.node.stash[NAMESPACES] = [cluster]
        real_gpu.install(installed := cluster.install_chart())
        yield installed


def stock_vllm(cluster, folder):
    """With the label, as a user with no privileges, and beside a container that is to get no GPU."""
    Case(deep_model).make(model := folder / "model")
    (script := folder / "vllm").write_text(CONSOLE_SCRIPT)
    for path in folder.rglob("*"):
        path.chmod(0o755)
    variables = ENVIRONMENT | dict(HOME="/tmp", USER="engine", GLOO_SOCKET_IFNAME="lo", HF_HUB_OFFLINE="1")
    volumes, as_image = real_gpu.with_vllm({"/model": model, "/usr/bin/vllm": script}, variables)
    _, deployment, service = cluster.example("vllm-cache.yaml")
    labels, template = {"app": "smollm"}, deployment["spec"]["template"]
    deployment["spec"]["selector"]["matchLabels"] = service["spec"]["selector"] = labels
    template["metadata"]["labels"] = labels | {"weightcache.io/cache": "auto"}
    plain = {"image": real_gpu.BARE.name, "securityContext": restricted(1234)}
    (engine,) = template["spec"]["containers"]
    engine |= plain | as_image | {"command": ["vllm", "serve"], "args": ["/model", *FLAGS, "--host=0.0.0.0"]}
    engine["readinessProbe"] |= {"periodSeconds": 1, "timeoutSeconds": 10}
    engine["lifecycle"] = {"preStop": {"sleep": {"seconds": 3}}}  # until every node has dropped it
    proxy = plain | {"name": "proxy", "command": IDLE}
    template["spec"] |= {"containers": [engine, proxy], "volumes": volumes, "runtimeClassName": "nvidia"}
    return deployment, service


def test_a_labelled_deployment_outlives_kills_and_a_rollout_on_one_gpu(system, gpu_operator, tmp_path):  # noqa: F811
    from tests.support.gpu import MIB, used_bytes

    cluster, idle = Cluster(system.kubeconfig, system.launcher), used_bytes()
    cluster.apply(*stock_vllm(cluster, tmp_path))
    await_build(cluster, "vllm-deployment")
    (first,), (daemon,) = serving(cluster), cluster.pods(DAEMONS)
    expected = answer(cluster, first)
    assert len(set(expected["token_logprobs"])) == 8
    assert (gpu_limits(daemon), gpu_limits(first)) == ({"keeper": "1"}, {})

    def log(pod, container="engine"):
        return cluster.kubectl("logs", name_of(pod), "-c", container)

    def named_gpu(pod):
        for container, count in {"engine": 1, "proxy": 0}.items():
            devices = cluster.kubectl("exec", name_of(pod), "-c", container, "--", "ls", "/dev")
            assert len(re.findall(r"nvidia\d", devices)) == count
        return pod["metadata"]["annotations"]["weightcache.io/gpus"]

    def restarts(pod):
        return [
            each["restartCount"] for each in cluster.get("pod", name_of(pod))["status"]["containerStatuses"]
        ]

    assert (uuid := named_gpu(first)).startswith("GPU-")
    with steady_requests(cluster, ["vllm"], "/v1/models") as outcomes:
        (core,) = attached_cores(cluster, first)
        cluster.execute(name_of(first), "kill", "-9", core)
        assert answer(cluster, first) == expected
        assert (len(attached_cores(cluster, first)), restarts(first), loads(cluster, daemon)) == (
            2,
            [0, 0],
            1,
        )

        # Only from outside its container can a first process be killed.
        everything = psutil.Process(system.host_pid).children(recursive=True)
        (keeper,) = (each for each in everything if is_keeper(each))
        keeper.kill()
        until(lambda: restarts(daemon) == [1] and "Ready after" in log(daemon, "keeper"), "a new keeper")
        assert (answer(cluster, first), loads(cluster, daemon)) == (expected, 0)
        assert never_unready(cluster, first)

        gpu_operator("nvidia", enabled=True)
        cluster.kubectl("rollout", "restart", "deployment/vllm")
        (second,) = serving(cluster, other_than=[first])
        until(lambda: "The KV cache has grown" in log(second), "the successor to take all the memory")
        assert (daemon_of(second), answer(cluster, second)) == (uid_of(daemon), expected)
        assert named_gpu(second) == f"k8s.device-plugin.nvidia.com/gpu={uuid}"
    print(outcomes)
    assert outcomes["vllm"].failed == 0

    cluster.kubectl("delete", "deployment", "vllm")
    until(lambda: used_bytes() <= idle + 2 * MIB, "the GPU's memory to be free")


def is_keeper(process):
    try:
        return process.cmdline()[1:4] == ["-m", "weightcache_daemon", "serve"]
    except psutil.NoSuchProcess:
        return False
