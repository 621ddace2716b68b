"""Serves admission reviews. The chart sends only the creation of labelled pods."""

import asyncio
import base64
import contextlib
import logging
import signal
import ssl
from http import HTTPStatus
from pathlib import Path

from aiohttp import web
from pydantic_core import from_json, to_json

from weightcache.tasks import within
from weightcache_operator import metrics
from weightcache_operator.admission.admit import admit
from weightcache_operator.admission.mirror import Mirror
from weightcache_operator.api import names
from weightcache_operator.api.names import Object
from weightcache_operator.installation import Installation, SetupError
from weightcache_operator.kube import ApiError, Kube, connect
from weightcache_operator.listeners import listen
from weightcache_operator.pods.parts import UnwirableError

log = logging.getLogger(__name__)

# The firewall of a private GKE cluster lets the API server reach only this and 443, which needs root.
PORT = 10250
_CERTIFICATE_SECONDS = 10


async def review(kube: Kube, mirror: Mirror, installation: Installation, request: Object) -> Object:
    pod = request["object"]
    if names.CACHE_LABEL not in pod["metadata"].get("labels", {}):
        return {"allowed": True}
    try:
        warnings = await admit(kube, mirror, installation, request["namespace"], pod)
    except UnwirableError as error:
        return _denial("refused", HTTPStatus.BAD_REQUEST, str(error))
    except Exception as error:
        log.warning("cannot wire a pod: %s", error, exc_info=not isinstance(error, ApiError))
        message = f"cannot wire the pod: {error}; try again, and if that lasts read the webhook's log"
        return _denial("error", HTTPStatus.INTERNAL_SERVER_ERROR, message)
    metrics.ADMISSIONS.labels("wired").inc()
    # Webhooks run in turn, so whole parts can be put back, which is quicker than finding what differs.
    parts = {f"/metadata/{at}": pod["metadata"][at] for at in ("labels", "annotations")}
    parts["/spec"] = pod["spec"]
    patch = to_json([{"op": "add", "path": at, "value": value} for at, value in parts.items()])
    return {
        "allowed": True,
        "warnings": warnings,
        "patchType": "JSONPatch",
        "patch": base64.b64encode(patch).decode(),
    }


def _denial(result: str, code: int, message: str) -> Object:
    metrics.ADMISSIONS.labels(result).inc()
    return {"allowed": False, "status": {"code": code, "message": message}}


async def serve(installation: Installation, tls_dir: Path, port: int) -> None:
    certificate, kube, stop = Certificate(tls_dir), await connect(), asyncio.Event()
    mirror = Mirror(kube)

    async def inject(request: web.Request) -> web.Response:
        with metrics.ADMISSION_SECONDS.time():
            try:
                asked = from_json(await request.read())["request"]
                answer = {"uid": asked["uid"], **await review(kube, mirror, installation, asked)}
            except (KeyError, TypeError, ValueError):
                raise web.HTTPBadRequest(text="that is no AdmissionReview of a pod") from None
        reply = {"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": answer}
        return web.json_response(body=to_json(reply))

    async def healthy(_: web.Request) -> web.Response:
        return web.Response(text="ok")

    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(kube.close)
        for namespace in installation.namespaces or [None]:
            stack.callback(asyncio.create_task(mirror.follow(namespace)).cancel)
        reviews = await listen(web.post("/inject", inject), port, certificate.context)
        stack.push_async_callback(reviews.cleanup)
        health = await listen(web.get("/healthz", healthy), names.HEALTH_PORT)
        stack.push_async_callback(health.cleanup)
        while not stop.is_set():
            certificate.refresh()
            with contextlib.suppress(TimeoutError):
                await within(stop.wait(), _CERTIFICATE_SECONDS)


class Certificate:
    """The kubelet swaps the files when their Secret is renewed."""

    def __init__(self, folder: Path) -> None:
        self._files = folder / "tls.crt", folder / "tls.key"
        try:
            self._loaded = self._files[0].read_bytes()
            self.context = self._load(ssl.create_default_context(ssl.Purpose.CLIENT_AUTH))
        except OSError as error:
            raise SetupError(
                f"cannot load the certificate in {folder} ({error}): "
                "give --tls-dir a folder with a tls.crt and its tls.key"
            ) from None

    def refresh(self) -> None:
        try:
            if (found := self._files[0].read_bytes()) != self._loaded:
                self._load(ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER))  # a bad pair would spoil the one in use
                self._load(self.context)
                self._loaded = found
                log.info("loaded a new certificate")
        except OSError as error:
            log.warning("keeping the old certificate: %s", error)

    def _load(self, context: ssl.SSLContext) -> ssl.SSLContext:
        context.load_cert_chain(*self._files)
        return context
