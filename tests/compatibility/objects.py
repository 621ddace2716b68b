"""WeightCaches that between them use every field. No one spec can: the CRD's rules keep some apart."""

from weightcache_operator.api import crd, names
from weightcache_operator.api.types import Spec, Status

_TEMPLATE = {
    "labels": {"team": "a"},
    "annotations": {"example.com/owner": "a"},
    "nodeSelector": {"pool": "gpu"},
    "affinity": {
        "nodeAffinity": {
            "requiredDuringSchedulingIgnoredDuringExecution": {
                "nodeSelectorTerms": [{"matchExpressions": [{"key": "zone", "operator": "Exists"}]}]
            }
        }
    },
    "tolerations": [{"key": "special", "operator": "Exists"}],
    "priorityClassName": "high",
    "serviceAccountName": "daemon",
    "securityContext": {"runAsUser": 1000, "fsGroup": 2000, "supplementalGroups": [3000]},
    "imagePullSecrets": [{"name": "pull"}],
    "volumes": [{"name": "scratch", "emptyDir": {"medium": "Memory"}}],
    "volumeMounts": [{"name": "scratch", "mountPath": "/scratch"}],
    "env": [{"name": "HF_HUB_OFFLINE", "value": "1"}],
    "resources": {"requests": {"cpu": 2, "memory": "4Gi"}, "limits": {"memory": "64Gi"}},
}
SPECS = {
    "least": {"model": "hf://org/llama", "engine": {"image": "engine"}},
    "pipeline": {
        "model": "hf://org/llama@v2",
        "engine": {"name": "transformers", "image": "engine:1", "args": ["--dtype=bfloat16"]},
        "tier": "Auto",
        "components": [
            {
                "name": "draft",
                "model": "pvc://models/draft",
                "engine": "safetensors",
                "args": ["--writable=cache.*"],
                "tier": "Host",
            }
        ],
        "hub": {"tokenSecret": {"name": "hub", "key": "read"}, "downloadClaim": "downloads"},
        "replicas": 3,
        "enginesPerReplica": 2,
        "gpus": 2,
        "gpuAccess": "DRA",
        "runtimeClassName": "nvidia",
        "transport": "vmm",
        "podTemplate": _TEMPLATE,
        "autotune": "Required",
        "warmup": {"function": "/app/warm.py:warm", "maxTokens": 4096, "timeoutSeconds": 600},
        "residency": {
            "workload": 8192,
            "probeSize": 1024,
            "promotion": False,
            "gpuMemory": "20Gi",
            "parking": True,
            "idleSeconds": 300,
        },
    },
    "two-nodes": {
        "model": "/models/llama",
        "engine": {"name": "vllm", "image": "vllm", "args": ["--enable-expert-parallel"]},
        "gpus": 8,
        "nodes": 2,
        "gpuAccess": "DevicePlugin",
        "transport": "ipc",
        "autotune": "Off",
    },
    "sidecar": {
        "model": "pvc://models",
        "engine": {"name": "vllm-plugin", "image": "vllm"},
        "placement": "Sidecar",
        "gpuAccess": "SameContainer",
        "residency": {"gpuMemory": 20_000_000_000},
    },
}


def as_stored(name):
    """With the defaults filled in, as the API server does."""
    return {
        "apiVersion": f"{names.GROUP}/{names.VERSION}",
        "kind": names.KIND,
        "metadata": dict(name=name, namespace="team", uid="cache-uid", generation=3, resourceVersion="7"),
        "spec": _defaulted(SPECS[name], crd.schema_of(Spec)),
        "status": Status.model_validate(
            _filled(crd.schema_of(Status)) if name == "pipeline" else {}
        ).to_json(),
    }


def _defaulted(value, schema):
    if isinstance(value, list):
        return [_defaulted(each, schema.get("items", {})) for each in value]
    if not isinstance(value, dict):
        return value
    fields = schema.get("properties", {})
    defaults = {key: field["default"] for key, field in fields.items() if "default" in field}
    return {key: _defaulted(each, fields.get(key, {})) for key, each in (defaults | value).items()}


def _filled(schema, name=""):
    match schema["type"]:
        case "object" if "properties" in schema:
            return {key: _filled(field, key) for key, field in schema["properties"].items()}
        case "object":
            return {"key": _filled(schema["additionalProperties"], name)}
        case "array":
            return [_filled(schema["items"], name)]
        case "string" if schema.get("format") == "date-time":
            return "2026-01-01T12:00:00Z"
        case "string":
            return schema.get("enum", [name])[0]
        case "boolean":
            return True
    return sum(name.encode()) << (30 if name.lower().endswith("bytes") else 0)


def unused_fields(crd_lines, objects):
    """`crd_lines` are the surface's."""
    used = {path for each in objects for path in _paths(each["apiVersion"].rpartition("/")[2], each)}
    fields = {line.removesuffix(".*") for line in crd_lines if " " not in line}
    return sorted(fields - used)


def _paths(path, value):
    yield path
    if isinstance(value, dict):
        for key, each in value.items():
            yield from _paths(f"{path}.{key}", each)
    elif isinstance(value, list):
        for each in value:
            yield from _paths(f"{path}[]", each)
