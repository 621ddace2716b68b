"""Admission and gate latency, each interleaved with a peer that leaves the operator out."""

import asyncio
import json
import time
from functools import partial

from tests.scale import objects
from tests.scale.api import path, path_of
from tests.scale.limits import BenchmarkError

_PAUSE_SECONDS = 0.3


async def create_pod(api, pod, **query):
    """The milliseconds until the whole answer had arrived."""
    start = time.perf_counter()
    reply = await api.send("POST", path(pod), pod, **query)
    took = time.perf_counter() - start
    wired = {"conditionType": objects.GATE} in json.loads(reply)["spec"].get("readinessGates", [])
    if wired != (objects.CACHE_LABEL in pod["metadata"]["labels"]):
        raise BenchmarkError(f"{path_of(pod)} was {'wired with no label' if wired else 'not wired'}")
    return took * 1e3


async def creations(api, keys, samples, **query):
    """A real one is deleted again, with a pause in which the scheduler and the controller catch up."""
    labelled, unlabelled = [], []
    for index in range(samples):
        for times in (labelled, unlabelled):
            name = f"probe-{len(labelled) + len(unlabelled)}"
            pod = objects.engine(keys[index % len(keys)], name, labelled=times is labelled)
            times.append(await create_pod(api, pod, **query))
            if "dryRun" not in query:
                await api.send("DELETE", path_of(pod), gracePeriodSeconds=0)
                await asyncio.sleep(_PAUSE_SECONDS)
    return labelled, unlabelled


async def gates(api, observer, keepers, keys):
    """For caches whose engines wait on a keeper that is still loading."""
    peer = objects.engine(keys[0], "peer", labelled=False)
    peer["spec"]["schedulingGates"] = [{"name": "example.com/never"}]
    await api.create(peer)
    opened, patched = [], []
    for index, key in enumerate(keys):
        if observer.open[key]:
            raise BenchmarkError(f"a gate of {key.name} opened before its keeper was ready")
        start = time.perf_counter()
        keepers[key].become_ready()
        end = await observer.moment(partial(observer.gates_open, key), f"the gates of {key.name}")
        opened.append((end - start) * 1e3)
        await asyncio.sleep(_PAUSE_SECONDS)  # the status and the Events follow the gates
        patched.append(await _bare_patch(api, observer, path_of(peer), f"Sample{index}"))
    return opened, patched


async def _bare_patch(api, observer, where, reason):
    patch = {"status": {"conditions": [{"type": objects.GATE, "status": "True", "reason": reason}]}}
    start = time.perf_counter()
    end, _ = await asyncio.gather(
        observer.moment(lambda: observer.reasons.get(where) == reason, "a bare PATCH"),
        api.patch(f"{where}/status", patch),
    )
    return (end - start) * 1e3
