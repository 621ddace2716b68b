"""The admission webhook. It keeps no state, so any replica of it can answer."""

import re
from pathlib import Path
from typing import Any, cast

import kopf

from weightcache_operator.api import names
from weightcache_operator.api.names import Object
from weightcache_operator.api.types import WeightCache
from weightcache_operator.kube import Kube
from weightcache_operator.specs.engine import gpu_warnings, inject
from weightcache_operator.specs.wiring import Wiring

PORT = 9443
_CACHE_NAME = re.compile(r"[a-z0-9]([-a-z0-9.]*[a-z0-9])?")


def register(
    registry: kopf.OperatorRegistry, settings: kopf.OperatorSettings, operator_image: str, tls_dir: Path
) -> None:
    """The chart owns the webhook's configuration, which sends only the creation of labelled pods."""
    kube = Kube()
    settings.admission.server = kopf.WebhookServer(
        port=PORT, certfile=tls_dir / "tls.crt", pkeyfile=tls_dir / "tls.key"
    )

    @kopf.on.mutate("v1", "pods", id="inject", labels={names.CACHE_LABEL: kopf.PRESENT}, registry=registry)
    async def admit(*, body: kopf.Body, patch: kopf.Patch, warnings: list[str], **_: Any) -> None:
        name = body.metadata.labels[names.CACHE_LABEL]
        if not _CACHE_NAME.fullmatch(name):
            raise kopf.AdmissionError(
                f"the label {names.CACHE_LABEL} must name a WeightCache, not {name!r}", 400
            )
        if body.spec.get("nodeName"):
            raise kopf.AdmissionError(
                "a pod with a WeightCache goes to a replica's node: remove nodeName", 400
            )
        cache = await kube.get(names.KIND, body.metadata.namespace, name)
        if cache is None:
            warnings.append(f"there is no WeightCache {name} in this namespace; the pod will wait for it")
        # With no cache, guess the default. The operator confirms the guess before it binds the pod.
        wiring = Wiring.of(WeightCache.model_validate(cache).spec) if cache else Wiring.GPU
        warnings += gpu_warnings(dict(body), wiring)
        patch.fns.append(lambda pod: inject(cast(Object, pod), wiring, operator_image))
