"""The two ways in which KServe fills a pod's model folder."""

import json
import re

from weightcache_operator.api.core import Container, EnvVar, PodBody
from weightcache_operator.api.names import DOWNLOAD_ANNOTATION
from weightcache_operator.api.spec import Spec
from weightcache_operator.pods.parts import UnwirableError

_IGNORED = "STORAGE_IGNORE_PATTERNS"
# KServe's * also matches a slash, and vLLM reads a Dense layer or an adapter in a subfolder from disk.
_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")


def modelcar_image(pod: PodBody, model: str) -> str | None:
    """For oci://, a container of the model's image links its own /models to the engine's folder."""
    link = re.compile(rf"\bln -sf /proc/\$+/root/models {re.escape(model)} ")
    cars = (each for each in pod["spec"]["containers"] if link.search(" ".join(each.get("args", ()))))
    return next((each.get("image") for each in cars), None)


def limit_download(pod: PodBody, spec: Spec) -> list[str]:
    """Returns warnings. The daemon pod has a copy of the storage initializer, and so the weights.

    Only its own download shows an engine that a URL has new weights, so the pod must ask to skip that.
    """
    initializers = [
        each
        for each in pod["spec"].get("initContainers", ())
        if each.get("name") == "storage-initializer" and spec.model in each.get("args", ())[1::2]
    ]
    can_skip = initializers and spec.target_ref and not spec.in_engine_pod
    match pod["metadata"]["annotations"].get(DOWNLOAD_ANNOTATION):
        case None if can_skip:
            return [
                "KServe downloads the weights for every pod: if those at its URI never change, "
                f"see in the manual whether the annotation {DOWNLOAD_ANNOTATION}: once suits the model"
            ]
        case "once" if can_skip:
            _ignore(initializers[0], *_WEIGHTS, *(spec.dialect.misleading_weights if spec.dialect else ()))
        case str(other) if other != "once":
            raise UnwirableError(f"{DOWNLOAD_ANNOTATION} takes only once, not {other!r}")
    return []


def _ignore(initializer: Container, *weights: str) -> None:
    variables = initializer.get("env", [])
    own = {each["name"]: each.get("value") for each in variables}.get(_IGNORED) or ""
    try:
        patterns = json.loads(own)
    except ValueError:  # KServe takes commas too
        patterns = own.split(",")
    patterns = [*filter(None, patterns if isinstance(patterns, list) else [patterns]), *weights]
    others = (each for each in variables if each["name"] != _IGNORED)
    initializer["env"] = [*others, EnvVar(name=_IGNORED, value=json.dumps(patterns))]
