"""The manual's reference page, from the types, parsers, schemas and metrics that it describes."""

import argparse
import dataclasses
import inspect
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import yaml
from prometheus_client import REGISTRY
from prometheus_client.core import Metric
from prometheus_client.parser import text_string_to_metric_families

import weightcache
from tools.sandbox.chart import SOURCE as CHART
from weightcache.engines.vllm.takeover.metrics import STANDBY_READY
from weightcache.protocol import messages as pb
from weightcache.protocol.status import Result
from weightcache_daemon.cli.main import COMMANDS
from weightcache_daemon.keeper.servers import metrics as keeper_metrics
from weightcache_operator import metrics as operator_metrics
from weightcache_operator.api import crd
from weightcache_operator.api.names import Object
from weightcache_operator.api.spec import Spec
from weightcache_operator.api.status import Condition, Status

Row = Sequence[str]


def page() -> str:
    fields, metrics = ("Field", "Type", "Default", "Meaning"), ("Name", "Type", "Labels", "Meaning")
    values = json.loads((CHART / "values.schema.json").read_bytes())
    parts = [
        "# Reference",
        "## Spec",
        "A WeightCache is `weightcache.io/v1alpha1`, and namespaced.",
        table(fields, field_rows(crd.schema_of(Spec), "")),
        "## Status",
        table(fields, field_rows(crd.schema_of(Status), "")),
        "## Chart values",
        "[values.yaml](../charts/weightcache/values.yaml) has the defaults.",
        table(("Value", "Meaning"), value_rows(values, "")),
        "## Alerts",
        table(("Alert", "Severity", "After", "Meaning"), alert_rows()),
        "## Metrics",
        table(metrics, metric_rows()),
        "## Commands",
        *(part for command in COMMANDS for part in command_parts(command)),
        "## Python",
        *(part for name in weightcache.__all__ for part in python_parts(name, getattr(weightcache, name))),
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


def table(headers: Row, rows: Iterable[Row]) -> str:
    cells = ([cell.replace("|", "\\|") for cell in row] for row in rows)
    lines = [f"| {' | '.join(row)} |" for row in (headers, *cells)]
    return "\n".join([lines[0], "|---" * len(headers) + "|", *lines[1:]])


def code(words: Iterable[object]) -> str:
    return ", ".join(f"`{word}`" for word in words)


def type_text(field: Object) -> str:
    choices = code(choice for choice in field.get("enum", ()) if choice not in ("", None))
    untyped = "integer or string" if field.get("x-kubernetes-int-or-string") else "any"
    kind: str = choices or field.get("type", untyped)
    match field:
        case {"minimum": low, "maximum": high}:
            return f"{kind}, {low} to {high}"
        case {"minimum": low}:
            return f"{kind}, at least {low}"
        case {"maximum": high}:
            return f"{kind}, at most {high}"
    return kind


def field_rows(schema: Object, prefix: str) -> Iterator[Row]:
    for name, field in schema.get("properties", {}).items():
        default = "required" if name in schema.get("required", ()) else field.get("default", "")
        default = str(default).lower() if isinstance(default, bool) else default
        default = "" if default in ({}, []) else default
        yield f"`{prefix}{name}`", type_text(field), str(default), field.get("description", "")
        yield from field_rows(field.get("items", field), f"{prefix}{name}{'[]' if 'items' in field else ''}.")


def value_rows(schema: Object, prefix: str) -> Iterator[Row]:
    for name, value in schema.get("properties", {}).items():
        yield f"`{prefix}{name}`", value.get("description", "")
        yield from value_rows(value, f"{prefix}{name}.")


def alert_rows() -> Iterator[Row]:
    for rule in yaml.safe_load((CHART / "files/alerts.yaml").read_bytes())["groups"][0]["rules"]:
        meaning = re.sub(
            r"\{\{.*?(\w+) \}\}",
            lambda at: at[1].upper(),
            "{summary}. {description}".format(**rule["annotations"]),
        )
        yield f"`{rule['alert']}`", rule["labels"]["severity"], rule.get("for", ""), meaning


def metric_rows() -> Iterator[Row]:
    for family in metric_families():
        if family.name.startswith("weightcache_"):
            labels = sorted({label for sample in family.samples for label in sample.labels} - {"le"})
            name = family.name + "_total" * (family.type == "counter")
            yield f"`{name}`", family.type, code(labels), family.documentation


def metric_families() -> Iterator[Metric]:
    """A label shows only on a sample, so each family is given one."""
    measured = pb.CleanUp(before_bytes=1, after_bytes=1, device_before_bytes=1, device_after_bytes=1)
    status = pb.Status(
        stage_times=[pb.StageTime()],
        conditions=[pb.Condition()],
        shards=[pb.ShardStatus(clean_up=measured)],
        tallies=[pb.Tally(result=each) for each in Result.ALL],
    )
    yield from text_string_to_metric_families(keeper_metrics.render(status).decode())
    ready = Condition(
        type="", status="True", reason="", message="", observed_generation=1, last_transition_time=""
    )
    operator_metrics.CACHES.seen["", ""] = Status(conditions=[ready])
    operator_metrics.API_REQUESTS.labels("GET")
    yield from REGISTRY.collect()
    yield from STANDBY_READY.collect()


def command_parts(command: Any) -> Iterator[str]:
    command.add_arguments(parser := argparse.ArgumentParser(add_help=False))

    def row(action: argparse.Action) -> Row:
        value = action.metavar or "|".join(map(str, action.choices or ()))
        return f"`{' '.join([*action.option_strings, str(value)]).strip()}`", (action.help or "") % vars(
            action
        )

    yield from (f"### {command.NAME}", command.__doc__, f"For example, `{command.EXAMPLE}`.")
    for group in parser._action_groups:
        if group._group_actions:
            yield table((str(group.title), "Meaning"), map(row, group._group_actions))


def python_parts(name: str, value: Any, heading: str = "###") -> Iterator[str]:
    signature = ""
    if inspect.isfunction(value):
        parameters = (each for each in inspect.signature(value).parameters.values() if each.name != "self")
        signature = str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters]))
    yield from (f"{heading} `{name}{signature}`", inspect.getdoc(value) or "")
    if dataclasses.is_dataclass(value):
        names = (each.name for each in dataclasses.fields(value) if each.name[0] != "_")
        yield f"Its fields: {code(names)}."
    if value in (weightcache.Attachment, weightcache.WarmUpRequest):
        for member, inner in vars(value).items():
            if member[0] != "_" and (inspect.isfunction(inner) or isinstance(inner, property)):
                yield from python_parts(f"{name}.{member}", inner, "####")
