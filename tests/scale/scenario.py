"""The benchmark's steps. One controller grows from a tenth to the full size, rests, and is restarted."""

import asyncio
import gc
import sys
import time
from collections import Counter
from typing import NamedTuple

from tests.scale import latency, nodes, objects, traffic
from tests.scale.api import ApiError
from tests.scale.kubelet import Kubelet
from tests.scale.limits import BenchmarkError, converge_seconds, until, within
from tests.scale.observer import WATCHED, Observer
from tests.scale.programs import Program
from tests.scale.report import Growth, Rest

_CREATORS = 4
_ADMISSION_SAMPLES = 1000
_CREATION_SAMPLES = 100
_GATE_SAMPLES = 30
# Longer than the controller's resync.
_REST_SECONDS = 305
_QUIET_SECONDS = 3
_IDLE_CORES = 0.1


class Reading(NamedTuple):
    at: float
    cpu_seconds: float
    peak_mib: float
    requests: Counter
    changes: Counter


class Scenario:
    def __init__(self, api, system, tasks, keepers, figures):
        self.api, self.tasks, self.keepers, self.figures = api, tasks, keepers, figures
        self.observer = Observer(Kubelet(api, tasks, keepers).see)
        self.controller, self.webhook, self.agent = (
            Program(api, system, each) for each in ("controller", "webhook", "node-agent")
        )

    async def run(self):
        figures = self.figures
        keys = [objects.key(index) for index in range(figures.caches + _GATE_SAMPLES)]
        tenth, full, extra = keys[: figures.caches // 10], keys[: figures.caches], keys[figures.caches :]
        await self.prepare()
        figures.tenth = await self.grow(tenth)
        figures.full = figures.tenth.plus(await self.grow(full[len(tenth) :]))
        gc.freeze()  # or the driver's own collections would show as latency

        _say(f"resting for {_REST_SECONDS} s")
        before = await self.read()
        await asyncio.sleep(_REST_SECONDS)
        rested = await self.read()
        figures.rest = self.between(before, rested)
        _say("restarting the controller")
        await self.restart()
        figures.restart = self.between(rested._replace(cpu_seconds=0), await self.read())

        _say("timing admission")
        figures.admission, figures.unlabelled = await latency.creations(
            self.api, full, _ADMISSION_SAMPLES, dryRun="All"
        )
        _say("timing gates")
        await self.hold(extra)
        figures.gate, figures.patch = await latency.gates(self.api, self.observer, self.keepers, extra)
        _say("timing creations")
        figures.creations = await latency.creations(self.api, full, _CREATION_SAMPLES)
        figures.last_peaks = [(await each.usage()).peak_mib for each in (self.controller, self.webhook)]

    async def prepare(self):
        await self.observer.start(self.api, self.tasks)
        await traffic.classify(self.api, (await self.controller.pods())[0]["spec"]["serviceAccountName"])
        for name in objects.NAMESPACES:
            await self.api.create(objects.namespace(name))
        await nodes.replace_real_nodes(self.api, self.tasks)
        async with within(60, "the namespaces to take pods"):
            for name in objects.NAMESPACES:
                while not await self.has_account(name):
                    await asyncio.sleep(0.5)
        await self.settle()

    async def has_account(self, namespace):
        try:
            return await self.api.get(f"/api/v1/namespaces/{namespace}/serviceaccounts/default")
        except ApiError as error:
            if error.status != 404:
                raise
            return None

    async def grow(self, keys):
        _say(f"creating {len(keys)} caches")
        observer, limit = self.observer, converge_seconds(len(keys))
        others = self.webhook, self.agent
        others_before = [await each.usage() for each in others]
        before = await self.read()
        admissions = await self.create(keys)
        await until(
            lambda: all(key in observer.ready and observer.gates_open(key) for key in keys),
            "every cache to be Ready and every gate to open",
            limit,
        )
        seconds = time.perf_counter() - before.at
        await until(lambda: all(map(observer.engines_run, keys)), "every engine to be scheduled", limit)
        await self.settle()
        after = await self.read()
        requests = after.requests - before.requests
        # Zeros at rest mean something only if these meters move under load.
        if not requests["writes"] or (after.changes - before.changes).keys() != WATCHED.keys():
            raise BenchmarkError(f"a meter missed the load: {dict(requests)}, {dict(after.changes)}")
        webhook, agent = [await each.usage() for each in others]
        return Growth(
            caches=len(keys),
            seconds=seconds,
            cpu_seconds=after.cpu_seconds - before.cpu_seconds,
            requests=requests["reads"] + requests["writes"],
            writes=requests["writes"],
            webhook_cpu_seconds=webhook.cpu_seconds - others_before[0].cpu_seconds,
            agent_cpu_seconds=agent.cpu_seconds - others_before[1].cpu_seconds,
            admissions=admissions,
            peak_mib=after.peak_mib,
            webhook_peak_mib=webhook.peak_mib,
            agent_peak_mib=agent.peak_mib,
        )

    async def create(self, keys):
        waiting, admissions = iter(keys), []

        async def creator():
            for key in waiting:
                await self.api.create(objects.cache(key))
                for index in range(objects.ENGINES_EACH):
                    admissions.append(await latency.create_pod(self.api, objects.engine(key, index)))

        await asyncio.gather(*(creator() for _ in range(_CREATORS)))
        return admissions

    async def hold(self, keys):
        """An open gate stays open, so each sample needs a new cache."""
        self.keepers.held.update(keys)
        await self.create(keys)
        await until(
            lambda: all(self.observer.engines_run(key) and self.followed(key) for key in keys),
            "engines to wait on their keepers",
            converge_seconds(len(keys)),
        )
        await self.settle()

    def followed(self, key):
        return key in self.keepers and self.keepers[key].streams > 0

    async def restart(self):
        for keeper in self.keepers.values():
            keeper.streams = 0
        await self.controller.restart()
        await until(lambda: all(map(self.followed, self.keepers)), "the controller to reach each keeper", 180)
        await self.settle()

    async def settle(self):
        """Until nothing has changed for a while, and the controller has all but stopped."""
        used = (await self.controller.usage()).cpu_seconds
        deadline = time.perf_counter() + 120
        while time.perf_counter() < deadline:
            start, earlier = time.perf_counter(), used
            await asyncio.sleep(_QUIET_SECONDS)
            used = (await self.controller.usage()).cpu_seconds
            if self.observer.last_change < start and used - earlier < _IDLE_CORES * _QUIET_SECONDS:
                return
        raise BenchmarkError(f"it never came to rest; the last change was to {self.observer.last_changed}")

    async def read(self):
        usage, requests = await self.controller.usage(), await traffic.count(self.api)
        return Reading(time.perf_counter(), *usage, requests, self.observer.changes.copy())

    def between(self, before, after):
        requests, changes = after.requests - before.requests, after.changes - before.changes
        if changes:
            _say(f"changed at rest: {dict(changes)}, last of all {self.observer.last_changed}")
        return Rest(
            seconds=after.at - before.at,
            cpu_seconds=after.cpu_seconds - before.cpu_seconds,
            peak_mib=after.peak_mib,
            reads=requests["reads"],
            writes=requests["writes"],
            leases=requests["leases"],
            changes=changes.total(),
        )


def _say(text):
    print(time.strftime("%H:%M:%S"), text, file=sys.stderr)
