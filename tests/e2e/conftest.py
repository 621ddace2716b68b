import uuid
from contextlib import ExitStack

import pytest

from sandbox import CannotRunError
from sandbox.cluster import Cluster
from sandbox.images import ENGINE, OPERATOR
from sandbox.start import throwaway_cluster
from tests.e2e.objects import STAND_IN_GPU, STAND_IN_TUNER, name_of, write_model


@pytest.fixture(scope="package")
def system(request, unavailable):
    """A cluster with the chart installed, in the release's namespace."""
    option = request.config.getoption
    with ExitStack() as stack:
        if option("kubeconfig"):
            cluster = Cluster(option("kubeconfig").absolute(), image_prefix=option("image_prefix"))
        else:
            try:
                images = [OPERATOR, ENGINE, STAND_IN_GPU, STAND_IN_TUNER]
                cluster = stack.enter_context(throwaway_cluster(images, option("cluster")))
            except CannotRunError as error:
                (unavailable if option("cluster") == "auto" else pytest.fail)(str(error))
        installed = cluster.install_chart()
        yield installed
        installed.run("helm", "uninstall", "weightcache")
        installed.kubectl("delete", "namespace", installed.namespace)


@pytest.fixture(scope="package")
def deleted(system):
    """Namespaces go while later tests run, and all must be gone at the end."""
    names = []
    yield names
    for name in names:
        system.kubectl("delete", "namespace", name, "--ignore-not-found", "--timeout=300s")


@pytest.fixture
def namespace(system, deleted):
    """Makes a namespace that enforces a Pod Security level, and deletes it afterwards."""
    made = []

    def make(pod_security):
        made.append(system.new_namespace(f"weightcache-test-{uuid.uuid4().hex[:6]}", pod_security))
        return made[-1]

    yield make
    for cluster in made:
        print(cluster.describe_trouble())  # pytest shows this only after a failure
        cluster.kubectl("delete", "namespace", cluster.namespace, "--wait=false")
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
        folder = {"path": f"/run/{cluster.namespace}", "type": "DirectoryOrCreate"}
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
        cluster.wait("--for=jsonpath={.status.phase}=Bound", "pvc/models")
        for file in files:
            for node in workers:
                write_model(cluster, node, file)
        return cluster

    yield make
    for volume in volumes:
        system.kubectl("delete", "persistentvolume", volume, "--wait=false")
