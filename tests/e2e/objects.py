"""Kubernetes objects for the tests, and waits on them."""

import json
from pathlib import Path

from sandbox import layers
from sandbox.cluster import condition, until
from sandbox.images import ENGINE, Image

GATE = "weightcache.io/ready"
IDLE = ["python3", "-c", "import signal; signal.signal(signal.SIGTERM, lambda *_: exit()); signal.pause()"]
_HERE = Path(__file__).parent / "stand_in_gpu"


def _stand_in_layers():
    def write(root):
        package = root / layers.SITE / "cuda/bindings"
        package.mkdir(parents=True)
        (package / "__init__.py").touch()
        (package / "driver.py").write_bytes((_HERE / "driver.py").read_bytes())

    return [layers.staged("stand-in-gpu", write)]


STAND_IN_GPU = Image("weightcache-stand-in-gpu:dev", _HERE / "Dockerfile", _stand_in_layers)
_SUPPORT = Path(__file__).parents[1] / "support"


def _stand_in_tuner_layers():
    own = [*(_SUPPORT / "stand_in_flashinfer").glob("[a-z]*"), _SUPPORT / "warm_ups.py"]
    return [*ENGINE.layers(), layers.files("stand-in-tuner", {f"{layers.SITE}/{at.name}": at for at in own})]


STAND_IN_TUNER = Image(
    "weightcache-stand-in-tuner:dev",
    _SUPPORT / "stand_in_flashinfer/Dockerfile",
    _stand_in_tuner_layers,
    env={"WARM_UP_FOLDER": "/run/weightcache-caches"},
)


def idle_example(cluster, name="smollm.yaml", **spec):
    """An example's cache and Deployment, with an engine that is up at once and loads nothing."""
    cache, deployment, *_ = cluster.example(name)
    cache["spec"] |= spec
    container = deployment["spec"]["template"]["spec"]["containers"][0]
    container |= {"command": IDLE, "args": []}
    del container["readinessProbe"]
    return cache, deployment


def as_stored(cluster, image):
    return {"name": "safetensors", "image": cluster.image_prefix + image.name}


def write_model(cluster, node, path):
    """Put a checkpoint of one tensor on the claim `models`, on one node."""
    form = {"dtype": "BF16", "shape": [1, 2]} if path.startswith("matrix") else {"dtype": "U8", "shape": [4]}
    header = json.dumps({"weight": {**form, "data_offsets": [0, 4]}}).encode()
    content = len(header).to_bytes(8, "little") + header + bytes([1, 2, 3, 4])
    writer = {
        "name": "writer",
        "image": cluster.image_prefix + STAND_IN_GPU.name,
        "command": ["python3", "-c", f"open('/models/{path}', 'wb').write({content!r})"],
        "volumeMounts": [{"name": "models", "mountPath": "/models"}],
    }
    spec = {
        "nodeName": node,
        "restartPolicy": "Never",
        "containers": [writer],
        "volumes": [{"name": "models", "persistentVolumeClaim": {"claimName": "models"}}],
    }
    name = f"writer-{node}"
    cluster.apply({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec})
    cluster.wait("--for=jsonpath={.status.phase}=Succeeded", f"pod/{name}")
    cluster.kubectl("delete", "pod", name)


def await_reason(cluster, name, kind, reason):
    def find():
        found = condition(cluster.get("weightcache", name), kind)
        return found if found.get("reason") == reason else None

    return until(find, f"{kind} to have the reason {reason}")


def await_pod(cluster, selector, check):
    return until(lambda: next(filter(check, cluster.pods(selector)), None), f"a pod with {selector}")


def holds(body, kind):
    return condition(body, kind).get("status") == "True"


def name_of(body):
    return body["metadata"]["name"]
