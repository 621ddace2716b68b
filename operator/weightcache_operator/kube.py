"""The Kubernetes API as plain JSON, since the client's own types drop the fields that they do not know."""

import json
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from http import HTTPStatus
from typing import Any

import aiohttp
from kubernetes.aio import client, config, dynamic, watch

from weightcache_operator import metrics
from weightcache_operator.api.names import API_VERSION, KIND, PLURAL, Object, ReadOnly
from weightcache_operator.installation import SetupError

MERGE = "application/merge-patch+json"
# Only built-in kinds take this one.
STRATEGIC_MERGE = "application/strategic-merge-patch+json"
_JSON = "application/json"
_TIMEOUT = aiohttp.ClientTimeout(total=20, sock_connect=5)
_WATCH_SECONDS = 50  # so a connection that has died in silence is noticed within a minute
_WATCH_TIMEOUT = aiohttp.ClientTimeout(total=_WATCH_SECONDS + 10, sock_connect=5)
_CORE, _APPS, _DRA = "/api/v1", "/apis/apps/v1", "/apis/resource.k8s.io/v1"
_NVIDIA = "/apis/nvidia.com/v1"
_PAGE_ITEMS = 100
_RESOURCES = {
    "ClusterPolicy": (_NVIDIA, "clusterpolicies"),
    "ClusterRole": ("/apis/rbac.authorization.k8s.io/v1", "clusterroles"),
    "Deployment": (_APPS, "deployments"),
    "DeviceClass": (_DRA, "deviceclasses"),
    "Event": (_CORE, "events"),
    "LeaderWorkerSet": ("/apis/leaderworkerset.x-k8s.io/v1", "leaderworkersets"),
    "Lease": ("/apis/coordination.k8s.io/v1", "leases"),
    "Namespace": (_CORE, "namespaces"),
    "NetworkPolicy": ("/apis/networking.k8s.io/v1", "networkpolicies"),
    "Node": (_CORE, "nodes"),
    "PersistentVolume": (_CORE, "persistentvolumes"),
    "PersistentVolumeClaim": (_CORE, "persistentvolumeclaims"),
    "Pod": (_CORE, "pods"),
    "PodDisruptionBudget": ("/apis/policy/v1", "poddisruptionbudgets"),
    "ResourceClaim": (_DRA, "resourceclaims"),
    "ResourceClaimTemplate": (_DRA, "resourceclaimtemplates"),
    "ResourceQuota": (_CORE, "resourcequotas"),
    "ResourceSlice": (_DRA, "resourceslices"),
    "RuntimeClass": ("/apis/node.k8s.io/v1", "runtimeclasses"),
    "Secret": (_CORE, "secrets"),
    "StatefulSet": (_APPS, "statefulsets"),
    KIND: (f"/apis/{API_VERSION}", PLURAL),
}
_REFUSALS = (
    HTTPStatus.BAD_REQUEST,
    HTTPStatus.FORBIDDEN,
    HTTPStatus.NOT_FOUND,
    HTTPStatus.UNPROCESSABLE_ENTITY,
)


class ApiError(Exception):
    def __init__(self, code: int, message: str) -> None:
        super().__init__(message)
        self.code = code

    @property
    def is_refusal(self) -> bool:
        """Unlike an outage or a race, which the next try gets past."""
        return self.code in _REFUSALS


def path(kind: str, namespace: str | None = None, name: str | None = None) -> str:
    root, plural = _RESOURCES[kind]
    return "/".join(filter(None, [root, namespace and f"namespaces/{namespace}", plural, name]))


def path_of(body: ReadOnly) -> str:
    return path(body["kind"], body["metadata"].get("namespace"), body["metadata"]["name"])


async def connect() -> "Kube":
    settings = client.Configuration()
    settings.disable_strict_ssl_verification = True  # many clusters' own CAs would fail it
    # A pod's proxy is for the outside, and compressing costs more than it saves within a cluster.
    settings.client_session_kwargs = {"trust_env": False, "skip_auto_headers": ["Accept-Encoding"]}
    try:
        config.load_incluster_config(settings)
    except config.ConfigException:
        try:
            loader = await config.load_kube_config(client_configuration=settings)
        except config.ConfigException as error:
            raise SetupError(
                f"found no cluster ({error}): run in a pod that has its service account's token, "
                "or set KUBECONFIG"
            ) from None
        settings.refresh_api_key_hook = loader.load_and_set  # it renews a token that has expired
    api = client.ApiClient(settings)
    api.user_agent = "weightcache-operator"
    return Kube(api)


class Kube:
    def __init__(self, api: client.ApiClient) -> None:
        # It is given whole paths, as its discovery keeps a cache of kinds on disk and would need refreshing.
        self._api = dynamic.DynamicClient(api)

    async def close(self) -> None:
        await self._api.client.close()

    async def get(self, kind: str, namespace: str | None, name: str) -> Object | None:
        try:
            return await self.request("GET", path(kind, namespace, name))
        except ApiError as error:
            if error.code == HTTPStatus.NOT_FOUND:
                return None
            raise

    async def list(self, kind: str, namespace: str | None, labels: dict[str, str]) -> list[Object]:
        """Empty if the cluster has no such kind."""
        selector = ",".join(f"{label}={value}" for label, value in labels.items())
        try:
            found = await self.request("GET", path(kind, namespace), query={"labelSelector": selector})
        except ApiError as error:
            if error.code == HTTPStatus.NOT_FOUND and _RESOURCES[kind][0] in (_DRA, _NVIDIA):
                return []
            raise
        return [{"apiVersion": found["apiVersion"], "kind": kind, **item} for item in found["items"]]

    async def pages(self, kind: str) -> AsyncIterator[Object]:
        """Every object of a kind that may have too many to hold at once."""
        query = {"limit": str(_PAGE_ITEMS), "continue": ""}
        while True:
            page = await self.request("GET", path(kind), query=query)
            for item in page["items"]:
                yield item
            query["continue"] = page["metadata"].get("continue", "")
            if not query["continue"]:
                return

    async def create(self, body: ReadOnly) -> Object:
        where = path(body["kind"], body["metadata"].get("namespace"))
        # Strict, or a misspelt field in a pod template would be dropped in silence.
        return await self.request("POST", where, body, query={"fieldValidation": "Strict"})

    async def request(
        self,
        method: str,
        where: str,
        body: ReadOnly | None = None,
        *,
        query: dict[str, str] | None = None,
        content_type: str = _JSON,
    ) -> Object:
        metrics.API_REQUESTS.labels(method).inc()
        with _as_api_errors(where):
            reply = await self._open(
                method, where, query or {}, _TIMEOUT, body=body, content_type=content_type
            )
            return dict(json.loads(await reply.read()))

    async def watch(self, where: str, version: str, **query: str) -> AsyncIterator[tuple[str, Object]]:
        """Each change after this version, with its type. It ends only with an ApiError."""
        query |= {"allowWatchBookmarks": "1", "timeoutSeconds": str(_WATCH_SECONDS)}
        resume = partial(self._open, "GET", where, query, _WATCH_TIMEOUT)
        with _as_api_errors(where):
            async with watch.Watch("object").stream(resume, resource_version=version) as events:
                async for event in events:
                    if not isinstance(event, dict):  # the client passes on a line that is no JSON
                        raise ApiError(HTTPStatus.BAD_GATEWAY, event)
                    if event["type"] != "BOOKMARK":
                        yield event["type"], event["raw_object"]

    async def _open(
        self, method: str, where: str, query: dict[str, str], limit: aiohttp.ClientTimeout, **options: Any
    ) -> Any:
        options |= {"query_params": list(query.items()), "_request_timeout": limit}
        return await self._api.request(method, where, serialize=False, **options)


@contextmanager
def _as_api_errors(where: str) -> Iterator[None]:
    try:
        yield
    except client.ApiException as error:
        raise ApiError(error.status, _message(error, where)) from None
    except (aiohttp.ClientError, TimeoutError) as error:
        cause = str(error) or "it timed out"
        raise ApiError(HTTPStatus.SERVICE_UNAVAILABLE, f"cannot reach the API server: {cause}") from None


def _message(error: client.ApiException, where: str) -> str:
    with suppress(ValueError, KeyError, TypeError):
        return str(json.loads(error.body)["message"])
    is_unserved = error.status == HTTPStatus.NOT_FOUND
    return f"this cluster does not serve {where}" if is_unserved else str(error.body or error.reason)
