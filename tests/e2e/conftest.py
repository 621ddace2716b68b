import json
import uuid
from contextlib import ExitStack
from dataclasses import replace

import pytest

from tests.e2e.images import IMAGES, STAND_IN_GPU
from tests.e2e.objects import HELPERS, IDLE, NAMESPACES, hurry, name_of, on_every_node, write_models
from tools.sandbox import CannotRunError
from tools.sandbox.cluster import Cluster, until
from tools.sandbox.images import OPERATOR
from tools.sandbox.start import throwaway_cluster

MODELS = "/run/weightcache-test-models"


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.failed:
        for cluster in item.stash.get(NAMESPACES, ()):
            report.sections.append((cluster.namespace, cluster.describe_trouble()))
    return report


@pytest.fixture(scope="package")
def system(request, unavailable):
    """A cluster with the chart installed, in the release's namespace."""
    option = request.config.getoption
    images = [replace(at, archive=option("operator_archive")) if at is OPERATOR else at for at in IMAGES]
    with ExitStack() as stack:
        if option("kubeconfig"):
            cluster = Cluster(option("kubeconfig").absolute(), image_prefix=option("image_prefix"))
        else:
            try:
                cluster = stack.enter_context(throwaway_cluster(images, option("cluster")))
            except CannotRunError as error:
                (unavailable if option("cluster") == "auto" else pytest.fail)(str(error))
        installed = cluster.install_chart()
        cluster.new_namespace(HELPERS, "privileged")
        on_every_node(cluster, "writer", STAND_IN_GPU, IDLE, MODELS)
        yield installed
        installed.run("helm", "uninstall", "weightcache")
        installed.kubectl("delete", "namespace", installed.namespace, HELPERS)


@pytest.fixture(scope="package")
def deleted(system):
    """Namespaces go while later tests run, and all must be gone at the end."""
    names = []
    yield names
    for name in names:
        until(lambda at=name: hurry(system, at), f"namespace {name} to go")


@pytest.fixture
def namespace(request, system, deleted):
    """Makes a namespace that enforces a Pod Security level, and deletes it afterwards."""
    made = request.node.stash[NAMESPACES] = []

    def make(pod_security):
        made.append(system.new_namespace(f"weightcache-test-{uuid.uuid4().hex[:6]}", pod_security))
        return made[-1]

    yield make
    for cluster in made:
        cluster.kubectl("delete", "namespace", cluster.namespace, "--wait=false", "--ignore-not-found")
        deleted.append(cluster.namespace)


@pytest.fixture(scope="package")
def workers(system):
    return [name_of(node) for node in system.get("nodes")["items"] if not node["spec"].get("taints")]


@pytest.fixture
def models(system, workers, namespace):
    """Gives a namespace the claim `models`, on a folder that each node has a copy of."""
    volumes = []

    def make(pod_security, *files):
        cluster = namespace(pod_security)
        size = {"storage": "1Mi"}
        shared = {"accessModes": ["ReadWriteMany"], "storageClassName": ""}
        folder = {"path": f"{MODELS}/{cluster.namespace}", "type": "DirectoryOrCreate"}
        volumes.append(cluster.namespace)
        cluster.apply(
            {
                "apiVersion": "v1",
                "kind": "PersistentVolume",
                "metadata": {"name": cluster.namespace},
                "spec": {**shared, "capacity": size, "hostPath": folder},
            },
            {
                "apiVersion": "v1",
                "kind": "PersistentVolumeClaim",
                "metadata": {"name": "models"},
                "spec": {**shared, "volumeName": cluster.namespace, "resources": {"requests": size}},
            },
        )
        write_models(cluster, workers, files)
        cluster.wait("--for=jsonpath={.status.phase}=Bound", "pvc/models")
        return cluster

    yield make
    for volume in volumes:
        system.kubectl("delete", "persistentvolume", volume, "--wait=false")


@pytest.fixture
def advertise_gpus(system, workers):
    """Gives each worker so many stand-in GPUs, as a device plugin would."""
    bare = [
        name for name in workers if "nvidia.com/gpu" not in system.get("node", name)["status"]["capacity"]
    ]

    def advertise(count):
        status = {"status": {kind: {"nvidia.com/gpu": count} for kind in ("capacity", "allocatable")}}
        for node in bare:
            system.kubectl(
                "patch", "node", node, "--subresource=status", "--type=merge", "-p", json.dumps(status)
            )

    yield advertise
    advertise(None)


@pytest.fixture
def local(system):
    if system.host_pid is None:
        pytest.skip("this fault is made only inside a local cluster's own namespaces")


@pytest.fixture
def reinstall(system):
    """Puts the release back as it was installed."""
    yield
    system.release()
    system.await_webhook()
