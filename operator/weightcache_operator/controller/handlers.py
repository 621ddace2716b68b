"""Turns kopf's events into work for the queue."""

from typing import Any

import kopf

from weightcache_operator.api import names
from weightcache_operator.controller.reconcile import Controller
from weightcache_operator.decisions.replicas import Installation
from weightcache_operator.decisions.snapshot import CacheKey
from weightcache_operator.kube import Kube


def register(
    registry: kopf.OperatorRegistry, settings: kopf.OperatorSettings, installation: Installation
) -> None:
    """Event handlers only: kopf's other kinds write annotations and finalizers to what they handle."""
    controller = Controller(Kube(), installation)

    @kopf.on.cleanup(registry=registry)
    async def close(**_: Any) -> None:
        await controller.close()

    @kopf.on.event(names.GROUP, names.VERSION, names.PLURAL, registry=registry)
    async def cache_changed(*, body: kopf.Body, **_: Any) -> None:
        controller.queue.add(CacheKey(body["metadata"]["namespace"], body["metadata"]["name"]))

    async def part_changed(*, labels: kopf.Labels, namespace: str | None, **_: Any) -> None:
        name = labels.get(
            names.CACHE_LABEL if labels[names.ROLE_LABEL] == names.ENGINE_ROLE else names.OWNER_LABEL
        )
        namespace = namespace or labels.get(names.OWNER_NAMESPACE_LABEL)
        if name and namespace:
            controller.queue.add(CacheKey(namespace, name))

    for plural in ("pods", "persistentvolumeclaims", "persistentvolumes"):
        settings.watching.label_selectors["v1", plural] = names.ROLE_LABEL
        ours = {names.ROLE_LABEL: kopf.PRESENT}
        kopf.on.event("v1", plural, id=plural, labels=ours, registry=registry)(part_changed)
