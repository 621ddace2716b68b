"""The WeightCaches as a watch shows them, so that an admission seldom waits for the API server."""

import asyncio
import json
import logging

from weightcache_operator.api.names import KIND, Object
from weightcache_operator.api.types import WeightCache
from weightcache_operator.kube import ApiError, Kube, path

log = logging.getLogger(__name__)

_RETRY_SECONDS = 3


class Mirror:
    def __init__(self, kube: Kube) -> None:
        self._kube = kube
        # By the namespace that is watched, or None for all. Each is here only while its watch runs.
        self._seen: dict[str | None, dict[tuple[str, str], str]] = {}

    async def get(self, namespace: str, name: str, *, is_expected: bool = True) -> WeightCache | None:
        """One that is expected may be newer than the watch's last event."""
        seen = self._seen.get(namespace, self._seen.get(None))
        if seen and (text := seen.get((namespace, name))):
            return WeightCache.model_validate_json(text)
        body = await self._kube.get(KIND, namespace, name) if is_expected or seen is None else None
        return WeightCache.model_validate(body) if body else None

    async def follow(self, namespace: str | None) -> None:
        while True:
            try:
                await self._follow(namespace)
            except ApiError as error:
                log.warning("cannot follow the WeightCaches: %s", error)
            finally:
                self._seen.pop(namespace, None)
            await asyncio.sleep(_RETRY_SECONDS)

    async def _follow(self, namespace: str | None) -> None:
        where = path(KIND, namespace)
        listed = await self._kube.request("GET", where)
        seen = self._seen[namespace] = {_key(each): _text(each) for each in listed.pop("items")}
        async for kind, body in self._kube.watch(where, listed["metadata"]["resourceVersion"]):
            if kind == "DELETED":
                seen.pop(_key(body), None)
            else:
                seen[_key(body)] = _text(body)


def _key(body: Object) -> tuple[str, str]:
    return body["metadata"]["namespace"], body["metadata"]["name"]


def _text(body: Object) -> str:
    """Far smaller than the objects, and one that this release cannot read spoils only its own pods."""
    body["metadata"].pop("managedFields", None)
    body.get("status", {}).pop("conditions", None)  # each admission would parse them, and none reads them
    return json.dumps(body)
