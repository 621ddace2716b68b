"""A pod that tries our image as a volume, beside a daemon pod and so just where its engines will run.

No version can tell: a runtime may mount nothing or forbid code, and a namespace's policy may refuse the pod.
"""

from typing import cast

from weightcache_operator.api import names
from weightcache_operator.api.core import PodBody, PodSpec
from weightcache_operator.api.names import ReadOnly
from weightcache_operator.pods import packages
from weightcache_operator.pods.parts import helper, picked

# On a daemon pod: WORKS, or why not.
ANNOTATION = f"{names.GROUP}/image-volumes"
WORKS = "true"
# On the trial's pod: the daemon pod's UID.
LABEL = f"{names.GROUP}/volume-trial"
_NAME = "weightcache-volume-trial"
_OF_DAEMON = (
    *("nodeName", "tolerations", "priorityClassName", "runtimeClassName"),
    *("serviceAccountName", "imagePullSecrets", "securityContext"),
)
# As the loader of a compiled module would, which a mount with noexec refuses.
_MAP_AS_CODE = "import mmap, os, sys; mmap.mmap(os.open(sys.argv[1], 0), 0, prot=mmap.PROT_EXEC)"
_RESOURCES = {"cpu": "100m", "memory": "64Mi"}


def verdict_on(daemon: ReadOnly) -> bool | None:
    """None until it has been tried."""
    said = daemon["metadata"].get("annotations", {}).get(ANNOTATION)
    return None if said is None else bool(said == WORKS)


def trial_pod(daemon: ReadOnly, operator_image: str) -> PodBody:
    name, namespace, uid = (daemon["metadata"][field] for field in ("name", "namespace", "uid"))
    spec = cast(PodSpec, picked(daemon["spec"], _OF_DAEMON))
    command = ["python3", "-I", "-S", "-c", _MAP_AS_CODE, f"{packages.MOUNTED}/hook/sitecustomize.py"]
    container = helper(daemon["spec"], _NAME, operator_image, command, packages.MOUNT)
    resources = {"requests": _RESOURCES, "limits": _RESOURCES}
    container |= {"resources": resources, "terminationMessagePolicy": "FallbackToLogsOnError"}
    spec |= {"containers": [container], "restartPolicy": "Never", "automountServiceAccountToken": False}
    packages.add_image_volume(spec, operator_image)
    # With a controller, so that it does not stop a drain.
    owner = {"apiVersion": "v1", "kind": "Pod", "name": name, "uid": uid, "controller": True}
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {
            "name": f"{_NAME}-{uid}",
            "namespace": namespace,
            "labels": {LABEL: uid},
            "ownerReferences": [owner],
        },
        "spec": spec,
    }


def outcome(trial: ReadOnly) -> str | None:
    """WORKS or why not, once that is known. A mesh's sidecar may keep the pod itself running."""
    status = trial.get("status", {})
    state = {each["name"]: each["state"] for each in status.get("containerStatuses", ())}.get(_NAME, {})
    if (ended := state.get("terminated")) and ended["exitCode"] == 0:
        return WORKS
    waiting = state.get("waiting", {})
    failed = ended or (waiting.get("reason") == "CreateContainerError" and waiting)
    if failed := failed or (status.get("phase") == "Failed" and status):
        last_line = failed.get("message", "").strip().rpartition("\n")[2]
        return f"its trial failed: {last_line or failed.get('reason')}"
    return None
