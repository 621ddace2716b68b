"""The trial of image volumes, and what the webhook and the controller make of it."""

import asyncio
import os
import subprocess
import sys
from dataclasses import replace

import pytest

from tests.support.snapshots import INSTALLATION, cache, engine_body, later, own, replica, snapshot
from weightcache_operator.admission.admit import admit
from weightcache_operator.controller import volume_trials
from weightcache_operator.decisions.actions import Bind, Remake, SetGate
from weightcache_operator.decisions.engines import decide_engines
from weightcache_operator.decisions.views import EnginePod
from weightcache_operator.kube import ApiError
from weightcache_operator.pods import volume_trial
from weightcache_operator.pods.packages import has_image_volume
from weightcache_operator.pods.volume_trial import ANNOTATION, WORKS

FAILS = "its trial failed: no"


def daemons(*notes):
    found = [replica(cache(), index, status={"phase": "Running"}) for index in range(len(notes))]
    for each, note in zip(found, notes, strict=True):
        each.body["metadata"]["annotations"] |= {ANNOTATION: note} if note else {}
    return found


def admitted(*notes, setting=None, workload="web-1"):
    class Mirror:
        async def get(self, *_, **__):
            return later(snapshot(cache(), daemons(*notes))).cache

    body = engine_body("a")
    if workload:
        own(body, workload)
    asyncio.run(admit(None, Mirror(), replace(INSTALLATION, image_volumes=setting), "team", body))
    return body


@pytest.mark.parametrize(
    ("notes", "setting", "mounts"),
    [
        ((), None, False),
        ((None,), None, False),
        ((WORKS,), None, True),
        ((WORKS, None), None, True),
        ((WORKS, FAILS), None, False),
        ((FAILS,), True, True),
        ((WORKS,), False, False),
    ],
)
def test_a_pod_mounts_our_image_if_the_chart_says_so_or_else_if_the_trials_passed(notes, setting, mounts):
    assert has_image_volume(admitted(*notes, setting=setting)["spec"]) is mounts


def test_a_pod_that_nothing_would_make_again_is_given_no_guess():
    assert not has_image_volume(admitted(WORKS, workload=None)["spec"])


@pytest.mark.parametrize(
    ("guess", "note", "setting", "step"),
    [
        (WORKS, WORKS, None, Bind),
        (WORKS, None, None, SetGate),
        (WORKS, FAILS, None, Remake),
        (WORKS, FAILS, True, Bind),
        (WORKS, None, True, Bind),
        (FAILS, None, None, Bind),
    ],
)
def test_a_guess_is_bound_only_beside_a_trial_that_passed(guess, note, setting, step):
    seen = snapshot(cache(), daemons(note), [EnginePod(admitted(guess))])
    assert [*map(type, decide_engines(seen, replace(INSTALLATION, image_volumes=setting)))] == [step]


@pytest.mark.parametrize(("mount", "passes"), [("exec", True), ("noexec", False), ("empty", False)])
@pytest.mark.usefixtures("as_root")
def test_the_trials_command_needs_our_files_on_a_mount_that_allows_code(tmp_path, mount, passes):
    (container,) = volume_trial.trial_pod(daemons(None)[0].body, "operator")["spec"]["containers"]
    _, *arguments, file = container["command"]
    file = f"{tmp_path}{file}"
    fill = "true" if mount == "empty" else f"mkdir -p {os.path.dirname(file)} && echo pass >{file}"
    script = f'mount -t tmpfs -o {mount.replace("empty", "exec")} none {tmp_path} && {fill} && exec "$@"'
    done = subprocess.run(
        ["unshare", "--mount", "sh", "-c", script, "sh", sys.executable, *arguments, file],
        capture_output=True,
        text=True,
    )
    assert (done.returncode == 0, "Traceback" in done.stderr) == (passes, not passes)


def in_state(**state):
    return {"phase": "Running", "containerStatuses": [{"name": "weightcache-volume-trial", "state": state}]}


class Api:
    """The trial's pod goes through these statuses, and stays at the last."""

    def __init__(self, statuses, errors=(), drops=False):
        self._statuses, self._errors, self._drops = list(statuses), list(errors), drops
        self.writes, self.noted = [], asyncio.get_running_loop().create_future()

    async def request(self, method, where, body=None, query=None, **_):
        if method == "GET":
            return {"metadata": {"annotations": {"openshift.io/sa.scc.uid-range": "1000700000/10000"}}}
        if query:
            return {"spec": {}} if self._drops else body
        self.writes.append(method)
        if method == "PATCH":
            assert (where.rpartition("/")[2], body["metadata"]["uid"]) == ("llama-daemon-0", "daemon-0")
            self.noted.set_result(body["metadata"]["annotations"][ANNOTATION])
        return {}

    async def create(self, body):
        if self._errors:
            raise self._errors.pop(0)
        assert body["spec"]["nodeName"] == "node0"
        assert body["spec"]["containers"][0]["securityContext"]["runAsUser"] == 1000700000
        self.writes.append("POST")

    async def list(self, _kind, _namespace, labels):
        if labels != {volume_trial.LABEL: "daemon-0"} or not self._statuses:
            return []
        return [{"status": self._statuses.pop(0) if self._statuses[1:] else self._statuses[0]}]


PASSED = in_state(terminated={"exitCode": 0})
WHOLE = ["POST", "PATCH", "DELETE"]


@pytest.mark.parametrize(
    ("api", "note", "writes"),
    [
        (dict(statuses=[{}, in_state(running={}), PASSED]), WORKS, WHOLE),
        (dict(statuses=[PASSED], errors=[ApiError(503, "down")]), WORKS, WHOLE),
        (dict(statuses=[PASSED], errors=[ApiError(409, "exists")]), WORKS, ["PATCH", "DELETE"]),
        (dict(statuses=[], errors=[ApiError(403, "a quota")]), "its trial was refused: a quota", ["PATCH"]),
        (dict(statuses=[], drops=True), "the API server drops image volumes", ["PATCH"]),
        (dict(statuses=[in_state(terminated={"exitCode": 1, "message": "Traceback\nno\n"})]), FAILS, WHOLE),
        (
            dict(statuses=[in_state(waiting={"reason": "CreateContainerError", "message": "no"})]),
            FAILS,
            WHOLE,
        ),
        (dict(statuses=[{"phase": "Failed", "reason": "OutOfcpu"}]), "its trial failed: OutOfcpu", WHOLE),
        (dict(statuses=[{"phase": "Pending"}]), "its trial did not end within 0 s", WHOLE),
    ],
)
@pytest.mark.parametrize("is_killed", [False, True])
def test_a_trial_runs_once_leaves_no_pod_and_notes_its_result(monkeypatch, api, note, writes, is_killed):
    monkeypatch.setattr(volume_trials, "_POLL_SECONDS", 0)
    monkeypatch.setattr(volume_trials, "_RETRY_SECONDS", 0)
    if "did not end" in note:
        monkeypatch.setattr(volume_trials, "_TRIAL_SECONDS", 0)

    engine = admitted() | {"status": {"phase": "Running"}}

    async def run():
        kube = Api(**api)
        trials, successor = (
            volume_trials.VolumeTrials(kube, "operator", lambda: asyncio.sleep(0)) for _ in "ab"
        )
        untried, tried = daemons(None, WORKS)
        for pod in (untried.body, untried.body, tried.body, engine):
            trials.see(pod, is_gone=False)
        (noted,) = daemons(await kube.noted)
        (successor if is_killed else trials).see(noted.body, is_gone=False)
        await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()})
        return kube.noted.result(), kube.writes

    assert asyncio.run(run()) == (note, writes)
