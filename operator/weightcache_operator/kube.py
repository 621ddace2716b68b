"""The Kubernetes API as plain JSON. The official client finds the credentials, but its calls would block."""

import json
import ssl
from http import HTTPStatus

import aiohttp
import kubernetes

from weightcache_operator import metrics
from weightcache_operator.api.names import API_VERSION, KIND, PLURAL, Object
from weightcache_operator.installation import SetupError

_TIMEOUT = aiohttp.ClientTimeout(total=20, sock_connect=5)
_CORE, _DRA = "/api/v1", "/apis/resource.k8s.io/v1"
_RESOURCES = {
    "ClusterRole": ("/apis/rbac.authorization.k8s.io/v1", "clusterroles"),
    "DeviceClass": (_DRA, "deviceclasses"),
    "Event": (_CORE, "events"),
    "Lease": ("/apis/coordination.k8s.io/v1", "leases"),
    "Node": (_CORE, "nodes"),
    "PersistentVolume": (_CORE, "persistentvolumes"),
    "PersistentVolumeClaim": (_CORE, "persistentvolumeclaims"),
    "Pod": (_CORE, "pods"),
    "ReplicaSet": ("/apis/apps/v1", "replicasets"),
    "ResourceClaim": (_DRA, "resourceclaims"),
    "ResourceClaimTemplate": (_DRA, "resourceclaimtemplates"),
    "Secret": (_CORE, "secrets"),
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


def path_of(body: Object) -> str:
    return path(body["kind"], body["metadata"].get("namespace"), body["metadata"]["name"])


def load_config() -> None:
    try:
        kubernetes.config.load_incluster_config()
    except kubernetes.config.ConfigException:
        try:
            kubernetes.config.load_kube_config()
        except kubernetes.config.ConfigException as error:
            raise SetupError(
                f"found no cluster ({error}): run in a pod that has its service account's token, "
                "or set KUBECONFIG"
            ) from None


class Kube:
    def __init__(self) -> None:
        load_config()
        self._config = kubernetes.client.Configuration.get_default_copy()
        self._session: aiohttp.ClientSession | None = None

    async def close(self) -> None:
        if self._session:
            await self._session.close()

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
            if error.code == HTTPStatus.NOT_FOUND and _RESOURCES[kind][0] == _DRA:
                return []
            raise
        return [{"apiVersion": found["apiVersion"], "kind": kind, **item} for item in found["items"]]

    async def create(self, body: Object, *, dry_run: bool = False) -> Object:
        # Strict, or a misspelt field in a pod template would be dropped in silence.
        query = {"fieldValidation": "Strict"} | ({"dryRun": "All"} if dry_run else {})
        return await self.request(
            "POST", path(body["kind"], body["metadata"].get("namespace")), body, query=query
        )

    async def request(
        self,
        method: str,
        where: str,
        body: Object | None = None,
        *,
        query: dict[str, str] | None = None,
        content_type: str = "application/json",
    ) -> Object:
        metrics.API_REQUESTS.labels(method).inc()
        headers = {"Accept": "application/json", "Content-Type": content_type}
        # Asked for each time, as the client renews a service account's token here.
        headers |= {each["key"]: each["value"] for each in self._config.auth_settings().values()}
        data = None if body is None else json.dumps(body)
        try:
            async with self._connect().request(
                method, self._config.host + where, params=query, data=data, headers=headers
            ) as response:
                answer = await response.read()
        except (aiohttp.ClientError, TimeoutError) as error:
            cause = str(error) or "it timed out"
            raise ApiError(HTTPStatus.SERVICE_UNAVAILABLE, f"cannot reach the API server: {cause}") from None
        if not response.ok:
            unserved = response.content_type != "application/json" and response.status == HTTPStatus.NOT_FOUND
            raise ApiError(
                response.status, f"this cluster does not serve {where}" if unserved else _message(answer)
            )
        return dict(json.loads(answer))

    def _connect(self) -> aiohttp.ClientSession:
        if self._session is None:
            context = ssl.create_default_context(cafile=self._config.ssl_ca_cert)
            context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # many clusters' own CAs would fail it
            if self._config.cert_file:
                context.load_cert_chain(self._config.cert_file, self._config.key_file)
            self._session = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(ssl=context),
                timeout=_TIMEOUT,
                headers={"User-Agent": "weightcache-operator"},
                skip_auto_headers=["Accept-Encoding"],
            )
        return self._session


def _message(data: bytes) -> str:
    try:
        return str(json.loads(data)["message"])
    except (ValueError, KeyError):
        return data.decode(errors="replace")
