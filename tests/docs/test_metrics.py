"""The tables of metrics have the names and labels that are exported, and no others."""

from prometheus_client import REGISTRY
from prometheus_client.parser import text_string_to_metric_families

from tests.docs.pages import code_in, prose, rows
from weightcache.protocol import messages as pb
from weightcache.protocol.status import Result
from weightcache_daemon.keeper.servers import metrics as keeper_metrics
from weightcache_operator import metrics as operator_metrics
from weightcache_operator.api.status import Condition, Status


def documented(heading):
    section = prose("docs/monitoring.md").split(f"\n## {heading}\n")[1].split("\n## ")[0]
    of_a_shard = code_in(section.partition("A shard's labels are")[2].partition(".")[0])
    return {
        name: set(of_a_shard if labels == "A shard's" else code_in(labels))
        for names, labels, _ in rows(section, "Name")
        for name in code_in(names)
    }


def exported(families, prefix):
    return {
        family.name.removeprefix(prefix) + "_total" * (family.type == "counter"): {
            label for sample in family.samples for label in sample.labels if label != "le"
        }
        for family in families
        if family.name.startswith(prefix)
    }


def test_the_keepers():
    measured = dict(before_bytes=1, after_bytes=1, device_before_bytes=1, device_after_bytes=1)
    status = pb.Status(
        stage_times=[{}],
        conditions=[{}],
        shards=[{"clean_up": measured}],
        tallies=[{"result": each} for each in Result.ALL],
    )
    families = text_string_to_metric_families(keeper_metrics.render(status).decode())
    assert exported(families, "weightcache_") == documented("Keepers' metrics")


def test_the_operators(monkeypatch):
    status = Status(conditions=[Condition.model_construct(type="Ready", status="True")])
    monkeypatch.setitem(operator_metrics.CACHES.seen, ("namespace", "cache"), (1, status))
    operator_metrics.API_REQUESTS.labels("GET")
    assert exported(REGISTRY.collect(), "weightcache_operator_") == documented("The operator's metrics")
