"""The keeper's gRPC servers."""

import asyncio
from collections.abc import AsyncIterator, Callable
from typing import Any

import grpc

from weightcache.errors import SettingsError
from weightcache.protocol import messages as pb
from weightcache.protocol import services
from weightcache.protocol.status import condition
from weightcache.protocol.tls import PEM_VARIABLE, Identity
from weightcache_daemon.errors import cannot_listen
from weightcache_daemon.keeper.report import CONDITION_TYPES, status_of
from weightcache_daemon.keeper.state import State
from weightcache_daemon.software import own_namespaces

_Health = pb.HealthCheckResponse
Methods = dict[services.Method[Any, Any], Callable[..., Any]]


class _Service:
    def __init__(self, state: State) -> None:
        self._state = state
        self.health: Methods = {
            services.CHECK_HEALTH: self.check_health,
            services.WATCH_HEALTH: self.watch_health,
        }
        self.monitor: Methods = {
            services.GET_STATUS: self.get_status,
            services.WATCH_STATUS: self.watch_status,
            services.HOLD: self.hold,
        }

    async def get_manifest(self, request: pb.ManifestRequest, context: Any) -> pb.ManifestReply:
        state = self._state
        if request.ticket not in state.tickets or state.tickets[request.ticket] not in state.shards:
            await context.abort(grpc.StatusCode.PERMISSION_DENIED, "this keeper has no such lease open")
        return state.shards[state.tickets[request.ticket]].published

    async def get_namespaces(self, request: pb.NamespacesRequest, context: Any) -> pb.Namespaces:
        return own_namespaces()

    async def get_status(self, request: pb.StatusRequest, context: Any) -> pb.Status:
        return status_of(self._state)

    async def watch_status(self, request: pb.StatusRequest, context: Any) -> AsyncIterator[pb.Status]:
        async for _ in self._state.changes():
            yield status_of(self._state)

    async def hold(self, request: pb.HoldRequest, context: Any) -> None:
        # No generator: one that is cancelled at its yield would hold on until it is collected.
        with self._state.hold():
            await context.write(pb.HoldReply())
            await asyncio.Future()

    async def check_health(self, request: pb.HealthCheckRequest, context: Any) -> pb.HealthCheckResponse:
        health = self._health(request.service)
        if health.status == _Health.SERVICE_UNKNOWN:
            await context.abort(grpc.StatusCode.NOT_FOUND, f"no service {request.service!r}")
        return health

    async def watch_health(
        self, request: pb.HealthCheckRequest, context: Any
    ) -> AsyncIterator[pb.HealthCheckResponse]:
        last = None
        async for _ in self._state.changes():
            if (health := self._health(request.service)) != last:
                last = health
                yield health

    def _health(self, service: str) -> pb.HealthCheckResponse:
        if service == services.LIVENESS:
            return _Health(status=_Health.SERVING)
        if service in ("", services.READINESS):
            return _Health(status=_Health.SERVING if self._state.ready else _Health.NOT_SERVING)
        if service in CONDITION_TYPES:
            holds = condition(status_of(self._state), service).status
            return _Health(status=_Health.SERVING if holds else _Health.NOT_SERVING)
        return _Health(status=_Health.SERVICE_UNKNOWN)


def local_server(state: State, address: str) -> grpc.aio.Server:
    service = _Service(state)
    own: Methods = {
        services.GET_MANIFEST: service.get_manifest,
        services.GET_NAMESPACES: service.get_namespaces,
    }
    return _server(address, service.health | service.monitor | own)


def health_server(state: State, address: str) -> grpc.aio.Server:
    """For anyone, since a kubelet's probe has no certificate."""
    return _server(address, _Service(state).health)


def status_server(state: State, address: str, own: Methods, identity: Identity | None) -> grpc.aio.Server:
    """Serves no manifest. A keeper with no key cannot tell who calls, so it serves only health."""
    if identity is None:
        return health_server(state, address)
    service = _Service(state)
    return _server(address, service.health | service.monitor | own, identity)


def _server(address: str, methods: Methods, identity: Identity | None = None) -> grpc.aio.Server:
    """Bound, and not yet started."""
    server = grpc.aio.server(
        handlers=[_handler(method, behaviour) for method, behaviour in methods.items()],
        options=[
            ("grpc.so_reuseport", 0),  # or two keepers would share a port's probes
            ("grpc.http2.max_ping_strikes", 0),  # the operator pings an idle stream
        ],
    )
    try:
        if identity:
            trusted, key, chain = identity.parts
            credentials = grpc.ssl_server_credentials([(key, chain)], trusted, require_client_auth=True)
            server.add_secure_port(address, credentials)
        else:
            server.add_insecure_port(address)
    except RuntimeError:
        if identity:  # gRPC fails in the same way for both
            hint = f"if that address is free, check that the key in {PEM_VARIABLE} fits its first certificate"
            raise SettingsError(f"{cannot_listen(address)}; {hint}") from None
        raise cannot_listen(address) from None
    return server


def _handler(method: services.Method[Any, Any], behaviour: Callable[..., Any]) -> grpc.GenericRpcHandler:
    wrap = grpc.unary_stream_rpc_method_handler if method.streams else grpc.unary_unary_rpc_method_handler
    handler = wrap(behaviour, method.request.FromString, method.reply.SerializeToString)
    return grpc.method_handlers_generic_handler(method.service, {method.name: handler})
