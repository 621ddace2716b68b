"""Runs the controller: kopf's events become work for the queue."""

import asyncio
import itertools
import os
import socket
from contextlib import AsyncExitStack
from typing import Any

import kopf
from aiohttp import web

from weightcache_operator.api import names
from weightcache_operator.controller.authority import Authority
from weightcache_operator.controller.reconcile import Controller
from weightcache_operator.controller.volume_trials import VolumeTrials
from weightcache_operator.decisions.snapshot import CacheKey
from weightcache_operator.installation import Installation
from weightcache_operator.kube import connect
from weightcache_operator.listeners import listen
from weightcache_operator.pods.workloads import cache_named_by


def run(installation: Installation, lease: str) -> None:
    registry, settings = kopf.OperatorRegistry(), kopf.OperatorSettings()
    settings.scanning.disabled = True  # needs no right to watch CRDs and namespaces
    settings.posting.enabled = False
    settings.watching.server_timeout = 300  # a watch that died silently ends by these
    settings.watching.client_timeout = 330
    settings.watching.chunk_size = 100  # with the next, a full list is never in memory at once
    settings.queueing.idle_timeout = 0.2
    settings.networking.connect_timeout = 5
    # For ever: neither an outage nor one watched namespace's deletion may end the controller.
    settings.networking.error_backoffs = itertools.repeat(3)
    kopf.on.login(registry=registry)(kopf.login_via_client)
    identity = os.environ.get("POD_ID") or f"{socket.gethostname()}-{os.getpid()}"
    kube = asyncio.run(connect())
    controller = Controller(kube, Authority.own(), installation, lease, identity)
    trials = VolumeTrials(kube, installation.operator_image, controller.leader.wait)
    _register(registry, settings, controller, trials, installation)
    kopf.run(
        registry=registry,
        settings=settings,
        standalone=True,
        clusterwide=not installation.namespaces,
        namespaces=installation.namespaces,
    )


def _register(
    registry: kopf.OperatorRegistry,
    settings: kopf.OperatorSettings,
    controller: Controller,
    trials: VolumeTrials,
    installation: Installation,
) -> None:
    """Event handlers only: kopf's other kinds write annotations and finalizers to what they handle."""
    running = AsyncExitStack()

    @kopf.on.startup(registry=registry)
    async def start(**_: Any) -> None:
        async def check(_: web.Request) -> web.Response:
            if election.done():
                raise web.HTTPInternalServerError(text="leader election has stopped")
            return web.json_response({"leads": controller.leader.leads})

        election = asyncio.create_task(controller.leader.run())
        running.callback(election.cancel)
        # kopf's own endpoint serves one address family.
        health = await listen(web.get("/healthz", check), names.HEALTH_PORT)
        running.push_async_callback(health.cleanup)

    @kopf.on.cleanup(registry=registry)
    async def close(**_: Any) -> None:
        trials.close()
        await running.aclose()
        await controller.close()

    @kopf.on.event(names.GROUP, names.VERSION, names.PLURAL, registry=registry)
    async def cache_changed(*, body: kopf.Body, type: str | None, **_: Any) -> None:
        if type is None:
            controller.queue.note_listing()
        controller.queue.add(CacheKey(body["metadata"]["namespace"], body["metadata"]["name"]))

    async def part_changed(*, labels: kopf.Labels, namespace: str | None, type: str | None, **_: Any) -> None:
        if type is None:
            controller.queue.note_listing()
        name = cache_named_by(labels)
        namespace = namespace or labels.get(names.OWNER_NAMESPACE_LABEL)
        if name and namespace and namespace in (installation.namespaces or [namespace]):
            controller.queue.add(CacheKey(namespace, name))

    async def pod_changed(*, body: kopf.Body, type: str | None, **_: Any) -> None:
        trials.see(body, is_gone=type == "DELETED")

    ours = {names.ROLE_LABEL: kopf.PRESENT}
    if installation.image_volumes is None:
        kopf.on.event("v1", "pods", labels=ours, registry=registry)(pod_changed)
    for plural in ("pods", "persistentvolumeclaims", "persistentvolumes"):
        settings.watching.label_selectors["v1", plural] = names.ROLE_LABEL
        kopf.on.event("v1", plural, id=plural, labels=ours, registry=registry)(part_changed)
