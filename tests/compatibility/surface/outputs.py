"""What scripts and monitoring read: JSON keys, HTTP routes, metrics and alerts."""

import asyncio
import contextlib
import io
import json
import re
import tempfile
from pathlib import Path
from unittest import mock

import yaml
from prometheus_client import REGISTRY
from prometheus_client.parser import text_string_to_metric_families

from tests.compatibility.samples import fill
from tests.compatibility.stored import ROOT
from tests.support.models import save_sparse
from tests.support.processes import free_address, http_get
from weightcache.protocol import messages as pb
from weightcache.protocol.status import Result
from weightcache_daemon.cli.main import main
from weightcache_daemon.doctor.findings import Check, Verdict
from weightcache_daemon.keeper import metrics, web
from weightcache_daemon.keeper.state import State
from weightcache_daemon.status_json import as_json
from weightcache_operator import metrics as operator_metrics
from weightcache_operator.api.status import Condition, Status


def describe():
    status = fill(pb.Status())
    status.tallies.extend(pb.Tally(result=each, reason="Any") for each in (Result.MISS, Result.FALLBACK))
    yield from describe_json("status --json ", as_json(status))
    yield from describe_json("plan --json ", _plan())
    yield from describe_json("doctor --json ", _doctor())
    yield from (f"doctor --json has the check {each.value}" for each in Check)
    yield from (f"doctor --json has the verdict {each.value}" for each in Verdict)
    yield from describe_metrics(text_string_to_metric_families(metrics.render(status).decode()))
    yield from describe_metrics(_operator_metrics())
    yield from asyncio.run(_keeper_routes())
    yield from _operator_routes()
    alerts = (ROOT / "charts/weightcache/files/alerts.yaml").read_text()
    yield from (f"alert {name}" for name in re.findall(r"alert: (\w+)", alerts))


def describe_json(path, value):
    yield f"{path.strip()} is {type(value).__name__}"
    if isinstance(value, dict):
        for key, each in value.items():
            yield from describe_json(f"{path}.{key}", each)
    elif isinstance(value, list):
        for each in value:
            yield from describe_json(f"{path}[]", each)


def describe_metrics(families):
    for family in families:
        if family.name.startswith("weightcache_"):
            yield f"metric {family.name} is a {family.type}"
            for sample in family.samples:
                yield from (f"metric {family.name} has the label {label}" for label in sample.labels)


def _plan():
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()) as printed:
        save_sparse(Path(folder, "model.safetensors"), {"weight": (4, 4)})
        assert main(["plan", folder, "--gpu-memory=80GiB", "--peak=1GiB", "--json"]) == 0
    return {**json.loads(printed.getvalue()), "notes": []}


def _doctor():
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()) as printed:
        assert main(["doctor", "--socket-dir", folder, "--json"]) == 1
    return json.loads(printed.getvalue())


def _operator_metrics():
    """A label shows only on a sample."""
    words = dict(type="Ready", status="True", reason="", message="", last_transition_time="")
    seen = {("team", "llama"): (1, Status(conditions=[Condition(**words, observed_generation=1)]))}
    operator_metrics.API_REQUESTS.labels("GET")
    with mock.patch.object(operator_metrics.CACHES, "seen", seen):
        return list(REGISTRY.collect())


async def _keeper_routes():
    """Those that the reply to a wrong path names, and that do answer."""
    address = free_address()
    async with web.serving(State(["model"]), address):
        _, hint = await asyncio.to_thread(http_get, address, "/")
        codes = {at: (await asyncio.to_thread(http_get, address, at))[0] for at in re.findall(r"/\w+", hint)}
    return [f"a starting keeper answers GET {path} with {code}" for path, code in codes.items()]


def _operator_routes():
    """As Kubernetes is told to call them, which tests/e2e has it do."""
    for each in filter(None, yaml.safe_load_all((ROOT / "deploy/manifests/operator.yaml").read_bytes())):
        for hook in each.get("webhooks", ()):
            yield f"the webhook answers POST {hook['clientConfig']['service']['path']}"
        for container in each.get("spec", {}).get("template", {}).get("spec", {}).get("containers", ()):
            if probe := container.get("livenessProbe", {}).get("httpGet"):
                yield f"{each['metadata']['name']} answers GET {probe['path']} on port {probe['port']}"
