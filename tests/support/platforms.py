"""Engine pods in the shapes that other projects give them, for the examples in deploy/examples/platforms.

They have what matters to us of `helm template` for vllm-stack 0.1.12 and llm-d-modelservice 0.4.12, and of
what KServe's templates, controller and webhook gave in August 2026.
"""

import yaml

from tools.sandbox import ROOT

GPU = {"limits": {"nvidia.com/gpu": "1"}}
# It asks vLLM for its version, chooses flags by that, and lets `eval` split the user's own.
KSERVE_SCRIPT = """
version=$(vllm --version 2>/dev/null | tail -1)
QUIET="--disable-uvicorn-access-log"
if [ "${VLLM_ADDITIONAL_ARGS:-}" != "" ]; then echo "vLLM $version, with more flags" >&2; fi
eval "exec vllm serve /mnt/models \\
  --served-model-name "%(name)s" "publishers/team/models/%(name)s" \\
  --port 8000 \\
  ${QUIET} \\
   \\
  ${VLLM_ADDITIONAL_ARGS} \\
  $@"
"""


def example(name):
    return yaml.safe_load((ROOT / f"deploy/examples/platforms/{name}.yaml").read_text())


def _probe(port, **timing):
    return {"httpGet": {"path": "/health", "port": port}, **timing}


def _template(labels, container, volumes, **spec):
    """`volumes` has each one's source and mount, by its name."""
    container["volumeMounts"] = [{"name": name, **mount} for name, (_, mount) in volumes.items()]
    spec["volumes"] = [{"name": name, **source} for name, (source, _) in volumes.items()]
    return {"metadata": {"labels": dict(labels)}, "spec": {"containers": [container], **spec}}


def kserve():
    spec = example("kserve")["spec"]
    (given,) = spec["template"]["containers"]
    claim, _, path = spec["model"]["uri"].removeprefix("pvc://").partition("/")
    container = given | {
        "command": ["/bin/bash", "-c", KSERVE_SCRIPT % spec["model"], "--"],
        "env": [
            {"name": "HOME", "value": "/home"},
            {"name": "HF_HUB_CACHE", "value": "/models"},
            *given["env"],
        ],
        "securityContext": {"runAsNonRoot": True, "capabilities": {"drop": ["ALL"]}}
        | given["securityContext"],
        "startupProbe": _probe(8000, periodSeconds=10, failureThreshold=60),
        "readinessProbe": _probe(8000, periodSeconds=1),
        "resources": GPU,
    }
    model = {"mountPath": "/mnt/models", "subPath": path, "readOnly": True}
    volumes = {name: ({"emptyDir": {}}, {"mountPath": f"/{name}"}) for name in ("home", "tmp", "models")}
    volumes["source"] = {"persistentVolumeClaim": {"claimName": claim}}, model
    return _template(spec["labels"], container, volumes)


def inference_service(uri=None):
    """After KServe's webhook, with the keys of the service account's Secrets."""
    spec = example("kserve-s3")["spec"]["predictor"]
    model, uri = spec["model"], uri or spec["model"]["storageUri"]
    container = {
        "name": "kserve-container",
        "image": f"vllm/vllm-openai:{model['runtimeVersion']}",
        "command": ["python", "-m", "vllm.entrypoints.openai.api_server"],
        "args": ["--port=8080", "--served-model-name=qwen", "--model=/mnt/models", *model["args"]],
        "env": [{"name": "HF_HOME", "value": "/tmp"}],
        "securityContext": {"capabilities": {"drop": ["ALL"]}},
        "resources": model["resources"],
    }
    shared = {"name": "provisioned", "mountPath": "/mnt" if uri.startswith("oci://") else "/mnt/models"}
    volumes = {shared["name"]: ({"emptyDir": {}}, shared)}
    template = _template(spec["labels"], container, volumes, serviceAccountName=spec["serviceAccountName"])
    template["metadata"]["annotations"] = spec["annotations"]
    if uri.startswith("oci://"):
        link = ["sh", "-c", "ln -sf /proc/$$$$/root/models /mnt/models && sleep infinity"]
        car = {"name": "modelcar", "image": uri.removeprefix("oci://"), "volumeMounts": [shared]}
        template["spec"]["containers"].append(car | {"args": link})
        template["spec"]["shareProcessNamespace"] = True
        return template
    container["volumeMounts"][0]["readOnly"] = True
    key = {"secretKeyRef": {"name": "s3", "key": "AWS_ACCESS_KEY_ID"}}
    initializer = {
        "name": "storage-initializer",
        "image": "kserve/storage-initializer",
        "args": [uri, "/mnt/models"],
        "env": [{"name": "AWS_ACCESS_KEY_ID", "valueFrom": key}, {"name": "S3_ENDPOINT", "value": "store"}],
        "volumeMounts": [shared, {"name": "gcs", "mountPath": "/var/secrets/", "readOnly": True}],
    }
    template["spec"]["initContainers"] = [initializer]
    template["spec"]["volumes"].append({"name": "gcs", "secret": {"secretName": "gcs"}})
    return template


def production_stack():
    (spec,) = example("production-stack")["servingEngineSpec"]["modelSpec"]
    flags = ["--host", "0.0.0.0", "--port", "8000", "--no-enable-prefix-caching"]
    flags += ["--max-model-len", str(spec["vllmConfig"]["maxModelLen"])]
    container = {
        "name": "vllm",
        "image": f"{spec['repository']}:{spec['tag']}",
        "imagePullPolicy": "Always",
        "command": ["vllm", "serve", spec["modelURL"], *flags],
        "env": [{"name": "HF_HOME", "value": "/data"}, {"name": "PROMETHEUS_MULTIPROC_DIR", "value": "/tmp"}],
        "securityContext": {"runAsNonRoot": False},
        "startupProbe": _probe(8000, periodSeconds=10, failureThreshold=60),
        "resources": GPU | {"requests": {"memory": spec["requestMemory"], **GPU["limits"]}},
    }
    volumes = {"storage": ({"persistentVolumeClaim": {"claimName": "storage"}}, {"mountPath": "/data"})}
    return _template(spec["podLabels"], container, volumes, runtimeClassName="nvidia")


def llm_d():
    values = example("llm-d")
    model, (given,) = values["modelArtifacts"], values["decode"]["containers"]
    name = model["uri"].removeprefix("hf://")
    container = {
        "name": given["name"],
        "image": given["image"],
        "command": ["vllm", "serve"],
        "args": [name, "--port", "8200", "--served-model-name", model["name"], *given["args"]],
        "env": [{"name": "HF_HOME", "value": "/model-cache"}, *given["env"]],
        "resources": GPU,
    }
    volumes = {"model": ({"emptyDir": {"sizeLimit": model["size"]}}, {"mountPath": "/model-cache"})}
    proxy = {"name": "proxy", "image": "proxy", "args": ["--vllm-port=8200"], "restartPolicy": "Always"}
    return _template(model["labels"], container, volumes, initContainers=[proxy])
