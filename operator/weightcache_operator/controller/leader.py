"""Leader election on a Lease, as two controllers could each give away a replica's last slot.

The official client's election neither gives the Lease up on exit nor takes it again after an outage.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable
from datetime import UTC, datetime

from weightcache_operator import metrics
from weightcache_operator.api.names import Object
from weightcache_operator.kube import ApiError, Kube, path_of

log = logging.getLogger(__name__)

_LEASE_SECONDS = 30
_WRITE_SECONDS = 20  # after a renewal. The rest is for writes on their way
_RENEW_SECONDS = 5
_POLL_SECONDS = 1


class Leader:
    def __init__(self, kube: Kube, lease: str, identity: str, on_deposed: Callable[[], None]) -> None:
        """`lease` is NAMESPACE/NAME."""
        self._kube = kube
        self._namespace, _, self._name = lease.partition("/")
        self._identity = identity
        self._on_deposed = on_deposed
        self._until = 0.0
        self._renewed = asyncio.Event()
        # Another's Lease expires by our clock, from when we saw it change, as clocks differ.
        self._seen = ("", 0.0)
        metrics.LEADER.set_function(lambda: self.leads)

    @property
    def leads(self) -> bool:
        return time.monotonic() < self._until

    async def wait(self) -> None:
        while not self.leads:
            self._renewed.clear()
            await self._renewed.wait()

    async def run(self) -> None:
        while True:
            try:
                await self._contend()
            except ApiError as error:
                log.warning("cannot take or renew the Lease: %s", error)
            await asyncio.sleep(_RENEW_SECONDS if self.leads else _POLL_SECONDS)

    async def resign(self) -> None:
        self._until = 0.0
        with contextlib.suppress(ApiError):
            lease = await self._kube.get("Lease", self._namespace, self._name)
            if lease and lease["spec"].get("holderIdentity") == self._identity:
                await self._kube.request("PUT", path_of(lease), lease | {"spec": {}})

    async def _contend(self) -> None:
        lease = await self._kube.get("Lease", self._namespace, self._name)
        start = time.monotonic()
        if lease and not self._is_open(lease, start):
            self._until = 0.0
            self._on_deposed()
            return
        spec = {
            "holderIdentity": self._identity,
            "leaseDurationSeconds": _LEASE_SECONDS,
            "renewTime": datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ"),
        }
        if lease:
            await self._kube.request("PUT", path_of(lease), lease | {"spec": spec})
        else:
            metadata = {"namespace": self._namespace, "name": self._name}
            kind = {"apiVersion": "coordination.k8s.io/v1", "kind": "Lease"}
            await self._kube.create({**kind, "metadata": metadata, "spec": spec})
        if not self.leads:
            log.info("leading")
        self._until = start + _WRITE_SECONDS
        self._renewed.set()

    def _is_open(self, lease: Object, now: float) -> bool:
        if (version := lease["metadata"]["resourceVersion"]) != self._seen[0]:
            self._seen = (version, now)
        holder = lease.get("spec", {}).get("holderIdentity")
        return not holder or holder == self._identity or now - self._seen[1] >= _LEASE_SECONDS
