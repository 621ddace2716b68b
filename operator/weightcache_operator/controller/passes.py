"""One pass over a reconcile's actions: their order, what each failure means, and when to look again."""

from collections.abc import Awaitable, Callable
from functools import partial
from http import HTTPStatus

from weightcache_operator import metrics
from weightcache_operator.api.records import timestamp
from weightcache_operator.controller.apply import Applier
from weightcache_operator.controller.authority import Authority
from weightcache_operator.controller.leader import Leader
from weightcache_operator.controller.queue import RESYNC_SECONDS
from weightcache_operator.decisions.actions import (
    Action,
    Create,
    Ensure,
    EnsureKey,
    Evict,
    Remake,
    Resize,
    Start,
    Wake,
)
from weightcache_operator.decisions.snapshot import Snapshot
from weightcache_operator.decisions.status import decide_status
from weightcache_operator.kube import ApiError, Kube

RACE_SECONDS = 2.0
_BUDGET_SECONDS = 2.0  # how often an eviction that a budget blocks is tried
_RESIZE_SECONDS = 60.0  # how often a refused resize is tried, as a quota sends no event
# Somebody changed or deleted the object since the snapshot, and the next snapshot will show it.
_RACES = (HTTPStatus.CONFLICT, HTTPStatus.NOT_FOUND)


class Pass:
    """One write that fails, such as an eviction that a budget blocks, must not hold up the others."""

    def __init__(self, kube: Kube, authority: Authority, leader: Leader, snapshot: Snapshot) -> None:
        self._leader = leader
        self._snapshot = snapshot
        self._applier = Applier(kube, authority, timestamp(snapshot.taken))
        self._errors: list[ApiError] = []
        self._again = RESYNC_SECONDS
        self._resize_refusal: str | None = None

    async def carry_out(self, actions: list[Action]) -> float:
        """Returns how soon to look again."""
        refusal, lacks_key = None, False
        for action in actions:
            if isinstance(action, Wake):
                self._wake(action.seconds)
            elif isinstance(action, Resize):
                await self._try(partial(self._resize, action))
            elif isinstance(action, Start) and lacks_key:
                continue  # its keeper would start with no key, and never be heard
            elif not isinstance(action, Remake):
                error = await self._try(partial(self._applier.apply, action), isinstance(action, Evict))
                lacks_key |= bool(error) and isinstance(action, EnsureKey)
                if error and error.is_refusal and isinstance(action, Create | Ensure | EnsureKey):
                    refusal = refusal or str(error)
        await self._report(refusal)
        for action in actions:
            if isinstance(action, Remake):
                await self._try(partial(self._applier.apply, action))
        await self._applier.events.flush()
        if self._errors:
            raise ApiError(self._errors[0].code, "; ".join(dict.fromkeys(map(str, self._errors))))
        return self._again

    async def _resize(self, action: Resize) -> None:
        """A refusal is for the status, and no error: before Kubernetes 1.33 it is the usual answer."""
        try:
            await self._applier.apply(action)
        except ApiError as error:
            has_gone = str(error) == f'pods "{action.pod.name}" not found'
            if has_gone or not error.is_refusal:
                raise
            why = "this cluster resizes no pod" if error.code == HTTPStatus.NOT_FOUND else str(error)
            self._resize_refusal = self._resize_refusal or why
            self._wake(_RESIZE_SECONDS)

    async def _report(self, refusal: str | None) -> None:
        snapshot = self._snapshot
        metrics.CACHES.seen.pop(snapshot.key, None)
        if cache := snapshot.cache:
            status = decide_status(snapshot, cache, refusal, self._resize_refusal)
            metrics.CACHES.seen[snapshot.key] = status
            await self._try(partial(self._applier.write_status, cache, status))

    async def _try(self, write: Callable[[], Awaitable[None]], is_eviction: bool = False) -> ApiError | None:
        if not self._leader.leads:
            raise ApiError(HTTPStatus.SERVICE_UNAVAILABLE, "the Lease has run out")
        try:
            await write()
        except ApiError as error:
            if error.code == HTTPStatus.SERVICE_UNAVAILABLE:
                raise  # the write may still land, so the rest of the plan no longer holds
            if is_eviction and error.code == HTTPStatus.TOO_MANY_REQUESTS:
                self._wake(_BUDGET_SECONDS)
            elif error.code in _RACES or "because it is being terminated" in str(error):  # its namespace
                self._wake(RACE_SECONDS)
            else:
                self._errors.append(error)
            return error
        return None

    def _wake(self, seconds: float) -> None:
        self._again = min(self._again, seconds)
