"""The Kubernetes API as plain JSON. Calls run in threads, as a blocking one would stall kopf."""

import asyncio
import json
from typing import Any

import kubernetes

from weightcache_operator.api.names import GROUP, KIND, PLURAL, VERSION, Object

_TIMEOUT_SECONDS = 20
_PLURALS = {
    "Event": "events",
    "Node": "nodes",
    "PersistentVolume": "persistentvolumes",
    "PersistentVolumeClaim": "persistentvolumeclaims",
    "Pod": "pods",
    "Secret": "secrets",
    KIND: PLURAL,
}


class ApiError(Exception):
    def __init__(self, code: int, message: str) -> None:
        super().__init__(message)
        self.code = code


def path(kind: str, namespace: str | None = None, name: str | None = None) -> str:
    root = f"/apis/{GROUP}/{VERSION}" if kind == KIND else "/api/v1"
    return "/".join(filter(None, [root, namespace and f"namespaces/{namespace}", _PLURALS[kind], name]))


def path_of(body: Object) -> str:
    return path(body["kind"], body["metadata"].get("namespace"), body["metadata"]["name"])


def load_config() -> None:
    try:
        kubernetes.config.load_incluster_config()
    except kubernetes.config.ConfigException:
        kubernetes.config.load_kube_config()


class Kube:
    def __init__(self) -> None:
        load_config()
        self._client = kubernetes.client.ApiClient()

    async def get(self, kind: str, namespace: str | None, name: str) -> Object | None:
        try:
            return await self.request("GET", path(kind, namespace, name))
        except ApiError as error:
            if error.code == 404:
                return None
            raise

    async def list(self, kind: str, namespace: str | None, labels: dict[str, str]) -> list[Object]:
        selector = ",".join(f"{label}={value}" for label, value in labels.items())
        found = await self.request("GET", path(kind, namespace), query={"labelSelector": selector})
        return [{"apiVersion": found["apiVersion"], "kind": kind, **item} for item in found["items"]]

    async def create(self, body: Object) -> None:
        await self.request("POST", path(body["kind"], body["metadata"].get("namespace")), body)

    async def request(
        self,
        method: str,
        where: str,
        body: Object | None = None,
        *,
        query: dict[str, str] | None = None,
        content_type: str = "application/json",
    ) -> Object:
        def send() -> Any:
            headers = {"Accept": "application/json", "Content-Type": content_type}
            prepared = self._client.param_serialize(
                method,
                where,
                query_params=query,
                header_params=headers,
                body=body,
                auth_settings=["BearerToken"],
            )
            response = self._client.call_api(*prepared, _request_timeout=_TIMEOUT_SECONDS)
            data = response.read()
            if response.status >= 400:
                raise ApiError(response.status, _message(data))
            return json.loads(data)

        return dict(await asyncio.to_thread(send))


def _message(data: bytes) -> str:
    try:
        return str(json.loads(data)["message"])
    except (ValueError, KeyError):
        return data.decode(errors="replace")
