"""Records Events. They are written last, so that they delay no gate."""

import logging

from weightcache.protocol.status import printable
from weightcache_operator.api.names import Object, ReadOnly
from weightcache_operator.api.spec import Workload
from weightcache_operator.kube import ApiError, Kube, path_of
from weightcache_operator.pods.ownership import reference_to

log = logging.getLogger(__name__)


class Recorder:
    def __init__(self, kube: Kube, now: str) -> None:
        self._kube = kube
        self._now = now
        self._pending: list[Object] = []
        self._for_workloads: list[tuple[Workload, str, str, str, bool]] = []

    def add(
        self,
        body: ReadOnly,
        reason: str,
        message: str,
        *,
        warning: bool = False,
        also_on: Workload | None = None,
    ) -> None:
        message = printable(message)
        log.info("%s: %s: %s", path_of(body), reason, message)
        metadata = body["metadata"]
        if "namespace" not in metadata:
            return
        if also_on:
            self._for_workloads.append((also_on, metadata["namespace"], reason, message, warning))
        event = {
            "apiVersion": "v1",
            "kind": "Event",
            "metadata": {"generateName": f"{metadata['name']}-", "namespace": metadata["namespace"]},
            "involvedObject": reference_to(body) | {"namespace": metadata["namespace"]},
            "type": "Warning" if warning else "Normal",
            "reason": reason,
            "message": message[:1024],
            "source": {"component": "weightcache-operator"},
            "firstTimestamp": self._now,
            "lastTimestamp": self._now,
            "count": 1,
        }
        self._pending.append(event)

    async def flush(self) -> None:
        try:
            for workload, namespace, reason, message, warning in self._for_workloads:
                # `kubectl describe` finds Events by the UID.
                if body := await self._kube.get(workload.kind, namespace, workload.name):
                    self.add(body, reason, message, warning=warning)
            for event in self._pending:
                await self._kube.create(event)
        except ApiError as error:  # a terminating namespace takes none
            log.debug("no event recorded: %s", error)
