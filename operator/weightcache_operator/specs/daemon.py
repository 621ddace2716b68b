"""A replica's daemon pod."""

import hashlib
import json

from weightcache.protocol.services import LIVENESS, READINESS
from weightcache_operator.api import names
from weightcache_operator.api.names import Object
from weightcache_operator.api.types import PVC_SCHEME, Spec, WeightCache
from weightcache_operator.specs import seeding
from weightcache_operator.specs.ownership import owned_metadata
from weightcache_operator.specs.wiring import Wiring, add_named, restricted, wire_container, wire_pod

_DRAIN_SECONDS = 600
_HOME = "/var/cache/weightcache"
_CLAIM_PATH = "/mnt/weightcache-model"


def pod_name(cache_name: str, index: int) -> str:
    return f"{cache_name}-daemon-{index}"


def status_address(ip: str) -> str:
    return f"[{ip}]:{names.STATUS_PORT}" if ":" in ip else f"{ip}:{names.STATUS_PORT}"


def spec_hash(spec: Spec) -> str:
    """Of the user's choices alone, so that neither a new operator nor a new default restarts a daemon."""
    chosen = spec.model_dump(mode="json", exclude={"replicas"}, exclude_defaults=True)
    return hashlib.sha256(json.dumps(chosen, sort_keys=True).encode()).hexdigest()[:16]


def daemon_pod(cache: WeightCache, index: int, operator_image: str, peers: str = "") -> Object:
    name, spec = cache.metadata.name, cache.spec
    metadata = owned_metadata(cache, pod_name(name, index), names.DAEMON_ROLE)
    metadata["annotations"] = {
        names.REPLICA_ANNOTATION: str(index),
        names.SPEC_HASH_ANNOTATION: spec_hash(spec),
        names.PEERS_ANNOTATION: peers,
    }
    keeper = _keeper(spec)
    keeper["env"] += seeding.variables(cache)
    pod = {
        "containers": [keeper],
        "volumes": [{"name": "home", "emptyDir": {}}],
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "terminationGracePeriodSeconds": _DRAIN_SECONDS + 10,
        "topologySpreadConstraints": [
            {
                "maxSkew": 1,
                "topologyKey": names.HOSTNAME_LABEL,
                "whenUnsatisfiable": "ScheduleAnyway",
                "labelSelector": {"matchLabels": metadata["labels"]},
            }
        ],
    }
    if spec.gpus:
        keeper["resources"]["limits"] = {names.GPU_RESOURCE: str(spec.gpus)}
        pod["tolerations"] = [names.GPU_TOLERATION]
    claim, _ = _locate(spec.model)
    if claim:
        source = {"claimName": claim, "readOnly": True}
        add_named(pod, "volumes", {"name": "model", "persistentVolumeClaim": source})
        add_named(keeper, "volumeMounts", {"name": "model", "mountPath": _CLAIM_PATH, "readOnly": True})
    wire_pod(pod, name, Wiring.of(spec), operator_image)
    wire_container(keeper, owns_sockets=True)
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": pod}


def _locate(model: str) -> tuple[str | None, str]:
    """The claim to mount, if any, and the model as the keeper finds it."""
    if not model.startswith(PVC_SCHEME):
        return None, model
    claim, _, path = model.removeprefix(PVC_SCHEME).partition("/")
    return claim, f"{_CLAIM_PATH}/{path}"


def _keeper(spec: Spec) -> Object:
    claim, model = _locate(spec.model)
    arguments = [
        *([f"--name={spec.model}"] if claim else []),
        f"--engine={spec.engine.name}",
        f"--device={'cuda' if spec.gpus else 'cpu'}",
        f"--transport={spec.transport}",
        f"--autotune={spec.autotune.lower()}",
        f"--max-tokens={spec.warmup.max_tokens}",
        f"--warmup-timeout={spec.warmup.timeout_seconds}",
        *([f"--warmup={spec.warmup.function}"] if spec.warmup.function else []),
        "--any-user",  # the volume decides who can reach the socket
        "--no-release",  # or one engine could close the gate of all the others
        f"--status-address=[::]:{names.STATUS_PORT}",
        f"--http-address=[::]:{names.HTTP_PORT}",
        f"--drain-timeout={_DRAIN_SECONDS}",
        "--failure-file=/dev/termination-log",
        "--",
        model,
    ]
    return {
        "name": "keeper",
        "image": spec.engine.image,
        "command": ["python3", "-m", "weightcache_daemon", "serve"],
        "args": [argument.replace("$", "$$") for argument in arguments],  # the kubelet expands $(NAME)
        # The uid has no entry in the image's passwd file, and torch asks for a user name.
        "env": [{"name": "HOME", "value": _HOME}, {"name": "USER", "value": "weightcache"}],
        "ports": [
            {"name": "status", "containerPort": names.STATUS_PORT},
            {"name": "metrics", "containerPort": names.HTTP_PORT},
        ],
        "volumeMounts": [{"name": "home", "mountPath": _HOME}],
        "resources": {"requests": {"cpu": "100m", "memory": "256Mi"}},
        "securityContext": restricted(),
        "terminationMessagePolicy": "FallbackToLogsOnError",
        # Patient, as a restart drops the cache. A hung keeper cannot drain, so it gets no time to.
        "livenessProbe": _probe(
            LIVENESS, periodSeconds=10, failureThreshold=6, terminationGracePeriodSeconds=5
        ),
        "readinessProbe": _probe(READINESS, periodSeconds=2),
    }


def _probe(service: str, **timing: int) -> Object:
    return {"grpc": {"port": names.STATUS_PORT, "service": service}, "timeoutSeconds": 5, **timing}
