"""What a user would create, and the public names by which the operator answers."""

from typing import NamedTuple

CACHE_LABEL = "weightcache.io/cache"
ROLE_LABEL = "weightcache.io/role"
OWNER_LABEL = "weightcache.io/owner"
DAEMON_UID = "weightcache.io/daemon-uid"
GATE = "weightcache.io/ready"

NAMESPACES = [f"team-{index}" for index in range(5)]
ENGINES_EACH = 4
_IMAGE = "registry.invalid/engine:1.0"


class Key(NamedTuple):
    namespace: str
    name: str


def key(index):
    return Key(NAMESPACES[index % len(NAMESPACES)], f"model-{index}")


def namespace(name):
    labels = {"pod-security.kubernetes.io/enforce": "restricted"}
    return {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}}


def cache(key):
    return {
        "apiVersion": "weightcache.io/v1alpha1",
        "kind": "WeightCache",
        "metadata": key._asdict(),
        "spec": {
            "model": f"hf://example/{key.name}",
            "engine": {"name": "transformers", "image": _IMAGE},
            "gpus": 0,
            "replicas": 1,
        },
    }


def engine(key, suffix, labelled=True):
    container = {
        "name": "engine",
        "image": _IMAGE,
        "args": ["serve", f"--model=example/{key.name}", "--port=8000"],
        "env": [{"name": "HOME", "value": "/tmp"}, {"name": "LOG_LEVEL", "value": "info"}],
        "ports": [{"name": "http", "containerPort": 8000}],
        "resources": {"requests": {"cpu": "500m", "memory": "1Gi"}, "limits": {"memory": "2Gi"}},
        "readinessProbe": {"httpGet": {"port": "http", "path": "/health"}},
        "volumeMounts": [{"name": "scratch", "mountPath": "/tmp"}],
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": 1000,
            "allowPrivilegeEscalation": False,
            "capabilities": {"drop": ["ALL"]},
            "seccompProfile": {"type": "RuntimeDefault"},
        },
    }
    labels = {"app": key.name} | ({CACHE_LABEL: key.name} if labelled else {})
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"namespace": key.namespace, "name": f"{key.name}-{suffix}", "labels": labels},
        "spec": {"containers": [container], "volumes": [{"name": "scratch", "emptyDir": {}}]},
    }
