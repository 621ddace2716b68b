"""A small client for the API server. A kubectl for each call would cost more than the operator does."""

import json
import ssl
from contextlib import asynccontextmanager

import aiohttp
import yaml

from tests.scale.limits import BenchmarkError

_WATCH_SECONDS = 1800


def path(body):
    """Of the collection that an object belongs in."""
    version, namespace = body["apiVersion"], body["metadata"].get("namespace")
    root = f"/apis/{version}" if "/" in version else f"/api/{version}"
    return f"{root}{f'/namespaces/{namespace}' if namespace else ''}/{body['kind'].lower()}s"


def path_of(body):
    return f"{path(body)}/{body['metadata']['name']}"


class ApiError(BenchmarkError):
    def __init__(self, status, message):
        super().__init__(message)
        self.status = status


class Api:
    def __init__(self, session):
        self._session = session

    async def send(self, method, where, body=None, content_type="application/json", **query):
        data = None if body is None else json.dumps(body)
        headers = {"Content-Type": content_type}
        async with self._session.request(method, where, data=data, headers=headers, params=query) as reply:
            await _check(reply)
            return await reply.read()

    async def get(self, where, **query):
        return json.loads(await self.send("GET", where, **query))

    async def create(self, body, **query):
        return json.loads(await self.send("POST", path(body), body, **query))

    async def patch(self, where, patch):
        await self.send("PATCH", where, patch, "application/strategic-merge-patch+json")

    async def version(self, where):
        return (await self.get(where, limit=1))["metadata"]["resourceVersion"]

    async def watch(self, where, version):
        """Every change after a version. It fails if it cannot resume, as a gap could hide a write."""
        timeout = aiohttp.ClientTimeout(total=_WATCH_SECONDS + 30)
        while True:
            query = dict(
                watch=1, resourceVersion=version, allowWatchBookmarks=1, timeoutSeconds=_WATCH_SECONDS
            )
            async with self._session.get(where, params=query, timeout=timeout) as reply:
                await _check(reply)
                async for line in reply.content:
                    event = json.loads(line)
                    if event["type"] == "ERROR":
                        raise BenchmarkError(f"the watch of {where} broke: {event['object']['message']}")
                    version = event["object"]["metadata"]["resourceVersion"]
                    if event["type"] != "BOOKMARK":
                        yield event["type"], event["object"]


async def _check(reply):
    if not reply.ok:
        raise ApiError(reply.status, f"{reply.method} {reply.url.path}: {await reply.text()}")


@asynccontextmanager
async def connect(kubeconfig):
    config = yaml.safe_load(kubeconfig.read_text())
    server, user = config["clusters"][0]["cluster"], config["users"][0]["user"]
    tls = ssl.create_default_context(cafile=server["certificate-authority"])
    tls.load_cert_chain(user["client-certificate"], user["client-key"])
    async with aiohttp.ClientSession(
        server["server"],
        connector=aiohttp.TCPConnector(ssl=tls),
        timeout=aiohttp.ClientTimeout(total=60),
        headers={"Accept-Encoding": "identity"},
        read_bufsize=1 << 20,
    ) as session:
        yield Api(session)
