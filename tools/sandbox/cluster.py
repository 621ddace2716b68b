"""Any cluster, driven as a user would: through kubectl and helm."""

import contextlib
import json
import os
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import yaml

from tools.sandbox import ROOT, chart, programs

T = TypeVar("T")
SYSTEM_NAMESPACE = "weightcache-system"
WAIT_SECONDS = 300


class CommandError(Exception):
    pass


def until(check: Callable[[], T | None], what: str, seconds: float = WAIT_SECONDS) -> T:
    """The first truthy result. A command that fails counts as a no."""
    deadline = time.monotonic() + seconds
    last: object = None
    pause = 0.25
    while time.monotonic() < deadline:
        try:
            if result := check():
                return result
        except CommandError as error:
            last = error
        time.sleep(pause := min(1.5 * pause, 1.5))
    raise TimeoutError(f"waited {seconds} s for {what}; last error: {last}")


@dataclass(frozen=True)
class Cluster:
    kubeconfig: Path
    # Runs a command where the API server can be reached.
    launcher: Sequence[str] = ()
    # Put before the names of the images that we build.
    image_prefix: str = ""
    namespace: str = "default"
    # Of a local cluster: the process whose namespaces it runs in.
    host_pid: int | None = None

    def on_control_plane(self, *command: str) -> None:
        """Inside a local cluster's own network and PID namespaces, to make faults there."""
        own = f"/proc/{self.host_pid}/ns"
        subprocess.run(["nsenter", f"--net={own}/net", f"--pid={own}/pid_for_children", *command], check=True)

    def command(self, program: str, *arguments: str) -> list[str]:
        here = () if "--all-namespaces" in arguments else ("-n", self.namespace)
        return [*self.launcher, programs.find(program), f"--kubeconfig={self.kubeconfig}", *here, *arguments]

    @property
    def env(self) -> dict[str, str]:
        env = os.environ | {"GOGC": "off", "GOMAXPROCS": "1"}  # these spare a short run a quarter of its work
        if self.launcher:  # a cluster in its own network is behind no proxy, and its files go with it
            env |= {"NO_PROXY": "*", "no_proxy": "*", "KUBECACHEDIR": str(self.kubeconfig.with_name("cache"))}
        return env

    def run(self, program: str, *arguments: str, stdin: str = "") -> str:
        command = self.command(program, *arguments)
        done = subprocess.run(command, input=stdin, capture_output=True, text=True, env=self.env)
        if done.returncode:
            raise CommandError(f"{program} {' '.join(arguments)}: {done.stderr.strip()}")
        return done.stdout

    def kubectl(self, *arguments: str, stdin: str = "") -> str:
        return self.run("kubectl", *arguments, stdin=stdin)

    def get(self, *what: str) -> Any:
        return json.loads(self.kubectl("get", *what, "-o", "json"))

    def apply(self, *objects: Any) -> None:
        self.kubectl("apply", "-f", "-", stdin=yaml.safe_dump_all(objects))

    def wait(self, *what: str) -> None:
        self.kubectl("wait", f"--timeout={WAIT_SECONDS}s", *what)

    def example(self, name: str) -> list[Any]:
        text = (ROOT / "deploy/examples" / name).read_text()
        return list(yaml.safe_load_all(text.replace("image: ", f"image: {self.image_prefix}")))

    def new_namespace(self, name: str, pod_security: str) -> "Cluster":
        self.kubectl("create", "namespace", name)
        inside = replace(self, namespace=name)
        inside.enforce(pod_security)
        until(lambda: inside.get("serviceaccount", "default"), "the default service account")
        return inside

    def enforce(self, pod_security: str) -> None:
        label = f"pod-security.kubernetes.io/enforce={pod_security}"
        self.kubectl("label", "--overwrite", "namespace", self.namespace, label)

    def install_chart(self, *settings: str) -> "Cluster":
        """Install, and return the release's namespace once the webhook admits pods."""
        system = self.new_namespace(SYSTEM_NAMESPACE, "privileged")
        system.release(*settings)
        self.await_webhook()
        return system

    def release(self, *settings: str) -> None:
        """Install or upgrade in this namespace, with the default values but for these KEY=VALUE."""
        values = (f"image.repository={self.image_prefix}weightcache-operator", *settings)
        flags = ("--wait", f"--timeout={WAIT_SECONDS}s", *(f"--set={at}" for at in values))
        with tempfile.TemporaryDirectory() as folder:
            self.run("helm", "upgrade", "--install", "weightcache", str(chart.package(Path(folder))), *flags)

        def going() -> list[Any]:
            return [pod for pod in self.get("pods")["items"] if "deletionTimestamp" in pod["metadata"]]

        until(lambda: not going(), "the old pods to go, as an old webhook answers to the last")

    def await_webhook(self) -> None:
        probe = ("run", "probe", "--image=none", "--labels=weightcache.io/cache=none", "--dry-run=server")
        until(
            lambda: "readinessGates" in replace(self, namespace="default").kubectl(*probe, "-oyaml"),
            "the webhook's Service",
        )

    def pods(self, selector: str) -> list[Any]:
        """Those that are not terminating."""
        found = self.get("pods", "-l", selector)["items"]
        return [pod for pod in found if "deletionTimestamp" not in pod["metadata"]]

    def ready_pod(self, selector: str) -> Any:
        def find() -> Any:
            ready = (pod for pod in self.pods(selector) if condition(pod, "Ready").get("status") == "True")
            return next(ready, None)

        return until(find, f"a ready pod with {selector}")

    def generate(self, service: str) -> Any:
        """Ask the example engine, through its Service."""
        url = f"/api/v1/namespaces/{self.namespace}/services/{service}:http/proxy/generate"
        return json.loads(until(lambda: self.kubectl("get", "--raw", url), f"an answer from {service}"))

    def describe_trouble(self) -> str:
        """The pods, warnings and logs of this namespace and the release's."""
        parts = []
        for place in {
            self.namespace: self,
            SYSTEM_NAMESPACE: replace(self, namespace=SYSTEM_NAMESPACE),
        }.values():
            commands = [("get", "weightcaches,pods", "-o", "wide"), ("events", "--types=Warning")]
            with contextlib.suppress(CommandError):
                pods = place.kubectl("get", "pods", "-o", "name").split()
                commands += [("logs", pod, "--all-containers", "--prefix", "--tail=25") for pod in pods]
            for command in commands:
                with contextlib.suppress(CommandError):
                    parts.append(place.kubectl(*command))
        return "".join(parts)

    def execute(self, pod: str, *command: str) -> str:
        return self.kubectl("exec", pod, "--", *command)


def condition(body: Any, kind: str) -> Any:
    return next((each for each in body.get("status", {}).get("conditions", []) if each["type"] == kind), {})
