"""Tries image volumes once beside each daemon pod, and notes the result on that pod."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable
from http import HTTPStatus

from weightcache_operator.api import names
from weightcache_operator.api.core import PodBody
from weightcache_operator.api.names import Object, ReadOnly
from weightcache_operator.controller.apply import fit_to_namespace
from weightcache_operator.kube import MERGE, ApiError, Kube, path, path_of
from weightcache_operator.pods import packages, volume_trial
from weightcache_operator.pods.ownership import is_going

log = logging.getLogger(__name__)

_AT_ONCE = 8  # an upgrade finds every daemon pod untried
_POLL_SECONDS = 0.5
_RETRY_SECONDS = 3.0
# A kubelet that lacks the feature only leaves the pod pending. After an upgrade the node must pull the image.
_TRIAL_SECONDS = 120.0
_LONGEST_REASON = 500


class VolumeTrials:
    def __init__(self, kube: Kube, operator_image: str, permit: Callable[[], Awaitable[None]]) -> None:
        """`permit` returns while this controller may write."""
        self._kube = kube
        self._image = operator_image
        self._permit = permit
        self._turns = asyncio.Semaphore(_AT_ONCE)
        # By the daemon pod's UID, and whether it has a verdict.
        self._tasks: dict[tuple[str, bool], asyncio.Task[None]] = {}

    def see(self, pod: ReadOnly, *, is_gone: bool) -> None:
        """For every change of one of our pods.

        A trial's pod stays until the verdict shows, so a controller that is killed loses neither.
        """
        uid, has_verdict = pod["metadata"]["uid"], volume_trial.verdict_on(pod) is not None
        is_gone = is_gone or is_going(pod)
        for outdated in (False, True) if is_gone else (not has_verdict,):
            if task := self._tasks.pop((uid, outdated), None):
                task.cancel()
        if (
            not is_gone
            and pod["metadata"]["labels"].get(names.ROLE_LABEL) == names.DAEMON_ROLE
            and pod.get("status", {}).get("phase") == "Running"
            and (uid, has_verdict) not in self._tasks
        ):
            step = self._remove if has_verdict else self._note
            trial = volume_trial.trial_pod(pod, self._image)
            self._tasks[uid, has_verdict] = asyncio.create_task(self._until_done(step, trial))

    def close(self) -> None:
        for task in self._tasks.values():
            task.cancel()

    async def _until_done(self, step: Callable[[PodBody], Awaitable[None]], trial: PodBody) -> None:
        while True:
            try:
                return await step(trial)
            except ApiError as error:
                log.warning("cannot try image volumes with %s: %s", path_of(trial), error)
                await asyncio.sleep(_RETRY_SECONDS)

    async def _note(self, trial: PodBody) -> None:
        namespace, (daemon,) = trial["metadata"]["namespace"], trial["metadata"]["ownerReferences"]
        async with self._turns:
            said = (await self._try(trial))[:_LONGEST_REASON]
            # With the UID, a successor of the same name is left alone.
            patch = {"uid": daemon["uid"], "annotations": {volume_trial.ANNOTATION: said}}
            await self._permit()
            where = path("Pod", namespace, daemon["name"])
            await self._kube.request("PATCH", where, {"metadata": patch}, content_type=MERGE)

    async def _remove(self, trial: PodBody) -> None:
        await self._permit()
        if await self._find(trial):
            await self._kube.request("DELETE", path_of(trial), {"gracePeriodSeconds": 0})

    async def _try(self, trial: PodBody) -> str:
        await self._permit()
        try:
            await fit_to_namespace(self._kube, trial)
            where = path("Pod", trial["metadata"]["namespace"])
            admitted = await self._kube.request("POST", where, trial, query={"dryRun": "All"})
            if not packages.has_image_volume(admitted["spec"]):
                return "the API server drops image volumes"
            await self._kube.create(trial)
        except ApiError as error:
            if error.is_refusal:
                return f"its trial was refused: {error}"
            if error.code != HTTPStatus.CONFLICT:  # an earlier try has left it
                raise
        return await self._await_outcome(trial)

    async def _await_outcome(self, trial: PodBody) -> str:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_TRIAL_SECONDS):
                while True:
                    if not (found := await self._find(trial)):
                        raise ApiError(HTTPStatus.NOT_FOUND, "the trial's pod was deleted")
                    if said := volume_trial.outcome(found[0]):
                        return said
                    await asyncio.sleep(_POLL_SECONDS)
        return f"its trial did not end within {_TRIAL_SECONDS:.0f} s"

    async def _find(self, trial: PodBody) -> list[Object]:
        """The controller may list pods, but not get one."""
        return await self._kube.list("Pod", trial["metadata"]["namespace"], trial["metadata"]["labels"])
