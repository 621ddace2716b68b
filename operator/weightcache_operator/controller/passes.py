"""One pass over a reconcile's actions: their order, what each failure means, and when to look again."""

from http import HTTPStatus

from weightcache_operator import metrics
from weightcache_operator.api.names import ReadOnly
from weightcache_operator.api.records import timestamp
from weightcache_operator.controller.apply import Applier
from weightcache_operator.controller.authority import Authority
from weightcache_operator.controller.leader import Leader
from weightcache_operator.controller.queue import RESYNC_SECONDS
from weightcache_operator.decisions import actions
from weightcache_operator.decisions.snapshot import Snapshot
from weightcache_operator.decisions.status import decide_status
from weightcache_operator.kube import ApiError, Kube
from weightcache_operator.pods.gpus import claimed_by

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
        # Why the API server would not create what the cache needs, and would not resize a pod.
        self._refusal: str | None = None
        self._resize_refusal: str | None = None
        self._lacks_key = False
        self._lacking_claims: set[str] = set()

    async def carry_out(self, decided: list[actions.Action]) -> float:
        """Returns how soon to look again."""
        for action in decided:
            if isinstance(action, actions.Wake):
                self._wake(action.seconds)
            elif isinstance(action, actions.Start) and self._lacks_key:
                continue  # its keeper would start with no key, and never be heard
            elif isinstance(action, actions.Create) and self._lacks_claim(action.body):
                continue  # it would count as a replica, and no idle one would give up its quota
            elif not isinstance(action, actions.Remake):
                await self._try(action)
        await self._report()
        for action in decided:
            if isinstance(action, actions.Remake):
                await self._try(action)
        await self._applier.events.flush()
        if self._errors:
            raise ApiError(self._errors[0].code, "; ".join(dict.fromkeys(map(str, self._errors))))
        return self._again

    def _lacks_claim(self, body: ReadOnly) -> bool:
        """Its own, or one of its followers', whose names begin with its own."""
        own = body["kind"] == "Pod" and claimed_by(body["spec"])
        return bool(own) and any(f"{each}-".startswith(f"{own}-") for each in self._lacking_claims)

    async def _report(self) -> None:
        snapshot = self._snapshot
        metrics.CACHES.seen.pop(snapshot.key, None)
        if cache := snapshot.cache:
            status = decide_status(snapshot, cache, self._refusal, self._resize_refusal)
            metrics.CACHES.seen[snapshot.key] = status
            await self._try(actions.SetStatus(cache, status))

    async def _try(self, write: actions.Write) -> None:
        if not self._leader.leads:
            raise ApiError(HTTPStatus.SERVICE_UNAVAILABLE, "the Lease has run out")
        try:
            await self._applier.apply(write)
        except ApiError as error:
            if error.code == HTTPStatus.SERVICE_UNAVAILABLE:
                raise  # the write may still land, so the rest of the plan no longer holds
            self._note_failure(write, error)

    def _note_failure(self, write: actions.Write, error: ApiError) -> None:
        self._lacks_key |= isinstance(write, actions.EnsureKey)
        if isinstance(write, actions.Create) and write.body["kind"] == "ResourceClaim":
            self._lacking_claims.add(write.body["metadata"]["name"])
        if error.is_refusal and isinstance(write, actions.Create | actions.Ensure | actions.EnsureKey):
            self._refusal = self._refusal or str(error)
        resizes_a_live_pod = (
            isinstance(write, actions.Resize) and str(error) != f'pods "{write.pod.name}" not found'
        )
        if error.is_refusal and resizes_a_live_pod:
            # It is for the status, and no error: before Kubernetes 1.33 it is the usual answer.
            why = "this cluster resizes no pod" if error.code == HTTPStatus.NOT_FOUND else str(error)
            self._resize_refusal = self._resize_refusal or why
            self._wake(_RESIZE_SECONDS)
        elif isinstance(write, actions.Evict) and error.code == HTTPStatus.TOO_MANY_REQUESTS:
            self._wake(_BUDGET_SECONDS)
        elif error.code in _RACES or "because it is being terminated" in str(error):  # its namespace
            self._wake(RACE_SECONDS)
        else:
            self._errors.append(error)

    def _wake(self, seconds: float) -> None:
        self._again = min(self._again, seconds)
