"""One of the operator's programs, seen through /proc in its real pods."""

import asyncio
import os
import re
from typing import NamedTuple

from tests.scale import nodes
from tests.scale.limits import BenchmarkError, within
from tools.sandbox.cluster import SYSTEM_NAMESPACE


class Usage(NamedTuple):
    # Of all its replicas together.
    cpu_seconds: float
    # Of its largest replica.
    peak_mib: float


class Program:
    def __init__(self, api, system, component):
        self._api, self._system, self._component = api, system, component
        self._processes = None

    async def pods(self):
        selector = f"app.kubernetes.io/component={self._component}"
        found = await self._api.get(f"/api/v1/namespaces/{SYSTEM_NAMESPACE}/pods", labelSelector=selector)
        pods = [pod for pod in found["items"] if _on_a_real_node(pod)]
        if not pods:
            raise BenchmarkError(f"the {self._component} has no pod")
        return pods

    async def usage(self):
        processes, ticks, peaks = set(), 0, []
        for pod in await self.pods():
            text = await self._execute(pod, "cat", "/proc/1/stat", "/proc/1/status", "/proc/1/cmdline")
            if "weightcache_operator" not in text:
                raise BenchmarkError(f"PID 1 of {pod['metadata']['name']} is not the operator")
            stat = text.partition("\n")[0].rpartition(")")[2].split()
            ticks += sum(map(int, stat[11:15]))  # user and system time, its own and its children's
            processes.add((pod["metadata"]["uid"], stat[19]))  # its start time
            peaks.append(int(re.search(r"VmHWM:\s*(\d+) kB", text)[1]) / 1024)
        if self._processes not in (None, processes):
            raise BenchmarkError(f"the {self._component} restarted by itself")
        self._processes = processes
        return Usage(ticks / os.sysconf("SC_CLK_TCK"), max(peaks))

    async def restart(self):
        """In place, as a new pod would land on a stand-in node."""
        pods = await self.pods()
        old = {_container(pod)["containerID"] for pod in pods}
        for pod in pods:
            # In the background, or the container's end could fail the exec.
            await self._execute(pod, "sh", "-c", "(sleep 1; kill 1) >/dev/null 2>&1 </dev/null &")
        async with within(120, f"the {self._component} to restart"):
            while not all(
                each["containerID"] not in old and "running" in each["state"]
                for each in map(_container, await self.pods())
            ):
                await asyncio.sleep(0.5)
        self._processes = None

    async def _execute(self, pod, *command):
        async with within(60, f"kubectl exec in the {self._component}"):
            return await asyncio.to_thread(self._system.execute, pod["metadata"]["name"], *command)


def _on_a_real_node(pod):
    return not pod["spec"].get("nodeName", nodes.PREFIX).startswith(nodes.PREFIX)


def _container(pod):
    return pod["status"]["containerStatuses"][0]
