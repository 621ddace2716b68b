"""The monitors, alerts and dashboard, through the real promtool."""

import json
import re
from functools import reduce

import pytest

from tests.support.chart import (
    MONITORED,
    MONITORING,
    SCOPED,
    CommandError,
    container,
    of_kind,
    render,
    run,
    selected,
)
from tools.sandbox import ROOT, programs

pytestmark = [pytest.mark.xdist_group("chart"), pytest.mark.usefixtures("chart_tools")]


@pytest.mark.parametrize(
    ("name", "kind"),
    list(zip(MONITORING, ["ServiceMonitor", "PodMonitor", "PrometheusRule", "ConfigMap"], strict=True)),
)
def test_each_monitoring_option_adds_its_own_labelled_objects(name, kind):
    objects = render(f'monitoring.{name}={{"enabled":true,"labels":{{"release":"metrics"}}}}')
    assert {key[0] for key in objects.keys() - render().keys()} - {"Service"} == {kind}
    assert {each["metadata"]["labels"]["release"] for each in of_kind(objects, kind)} == {"metrics"}


def relabelled(endpoint):
    return {
        each["targetLabel"]: each.get("replacement") or each["sourceLabels"][0]
        for each in endpoint["relabelings"]
    }


@pytest.mark.parametrize("name", ["controller", "webhook"])
def test_a_service_monitor_leads_to_the_metrics_port(name):
    objects = render(*MONITORED, 'monitoring.serviceMonitor.interval="1m"')
    monitor = objects["ServiceMonitor", f"wc-{name}", "system"]["spec"]
    (endpoint,) = monitor["endpoints"]
    ((service, port),) = (
        (service["spec"], port)
        for service in of_kind(objects, "Service")
        for port in service["spec"]["ports"]
        if monitor["selector"]["matchLabels"].items() <= service["metadata"]["labels"].items()
        and port["name"] == endpoint["port"]
    )
    assert selected(objects, service["selector"]) == [name]
    assert {"name": port["targetPort"], "containerPort": 8081} in container(objects, name)["ports"]
    assert (endpoint["interval"], relabelled(endpoint)) == ("1m", {"job": f"weightcache-{name}"})


@pytest.mark.parametrize(
    ("role", "port", "label"), [("daemon", "metrics", "owner"), ("engine", "wc-metrics", "cache")]
)
def test_a_pod_monitor_names_each_keepers_cache(role, port, label):
    key = "PodMonitor", f"wc-keeper-{role}", "system"
    monitor = render(*MONITORED)[key]["spec"]
    (endpoint,) = monitor["podMetricsEndpoints"]
    assert (monitor["selector"], endpoint["port"]) == ({"matchLabels": {"weightcache.io/role": role}}, port)
    assert relabelled(endpoint) == {
        "job": "weightcache-keeper",
        "cache_namespace": "__meta_kubernetes_namespace",
        "cache": f"__meta_kubernetes_pod_label_weightcache_io_{label}",
    }
    assert monitor["namespaceSelector"] == {"any": True}
    assert render(*MONITORED, SCOPED)[key]["spec"]["namespaceSelector"] == {"matchNames": ["a", "123"]}


def alerts(*settings):
    (group,) = of_kind(render(*MONITORED, *settings), "PrometheusRule")[0]["spec"]["groups"]
    return {rule["alert"]: rule for rule in group["rules"]}


def dashboard_queries():
    dashboard = json.loads(of_kind(render(*MONITORED), "ConfigMap")[0]["data"]["weightcache.json"])
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    for variable in dashboard["templating"]["list"]:
        if variable["type"] == "query":
            queries.append(re.fullmatch(r"label_values\((.*), \w+\)", variable["query"])[1])
    values = {"$__rate_interval": "5m", "$namespace": "n", "$cache": "c"}
    return [reduce(lambda text, pair: text.replace(*pair), values.items(), query) for query in queries]


def test_the_dashboard_can_go_where_grafana_looks():
    objects = render(*MONITORED, 'monitoring.dashboard.namespace="grafana"')
    assert objects["ConfigMap", "wc-dashboard", "grafana"]["metadata"]["labels"]["grafana_dashboard"] == "1"


def test_an_alert_can_be_left_out():
    setting = "monitoring.prometheusRule.disabledAlerts"
    assert alerts().keys() - alerts(f'{setting}=["WeightCacheFallbacks"]').keys() == {"WeightCacheFallbacks"}
    with pytest.raises(CommandError, match="no alert is named Fallbacks"):
        alerts(f'{setting}=["Fallbacks"]')


def documented(heading):
    """The rows of the tables under a heading of the reference, for each name in their first cells."""
    section = (ROOT / "docs/api.md").read_text().split(f"\n## {heading}\n")[1].split("\n## ")[0]
    rows = re.findall(r"^\| (`.*?) \|(.*)", section, re.MULTILINE)
    return {name: rest for first, rest in rows for name in re.findall(r"`(\w+)`", first)}


def test_alerts_and_panels_use_only_documented_metrics():
    known = {"up", "process_cpu_seconds_total", "process_resident_memory_bytes"}
    for name, text in documented("Metrics").items():
        known |= {
            name + suffix for suffix in (["_bucket", "_sum", "_count"] if "histogram" in text else [""])
        }
    for query in [*dashboard_queries(), *(rule["expr"] for rule in alerts().values())]:
        bare = re.sub(r"\{.*?\}|\[.*?\]|by \(.*?\)|\w+\(", " ", query)
        used = set(re.findall(r"\b[a-z_]\w*", bare)) - {"sum", "max", "count", "or", "unless", "offset"}
        assert used, query
        assert used <= known, query


def test_every_alert_is_tried():
    for fires in (True, False):
        assert {f"WeightCache{case[0]}" for case in ALERT_CASES if case[2] == fires} == alerts().keys()


def promtool_test(folder, rules, series, minute, expected):
    """`expected` gives each query's samples at that minute, and `series` one value a minute."""
    (folder / "rules.yaml").write_text(json.dumps({"groups": [{"name": "all", "rules": rules}]}))
    case = {
        "interval": "1m",
        "input_series": [{"series": name, "values": values} for name, values in series.items()],
        "promql_expr_test": [
            {"expr": query, "eval_time": f"{minute}m", "exp_samples": samples}
            for query, samples in expected.items()
        ],
    }
    (folder / "test.yaml").write_text(json.dumps({"rule_files": ["rules.yaml"], "tests": [case]}))
    run(programs.find("promtool"), "test", "rules", folder / "test.yaml")


def operator_series(name, labels=""):
    return f"weightcache_operator_{name}{{{labels}}}"


CACHE = 'cache_namespace="n",cache="c"'
ON, OFF, RISING = "1x90", "0x90", "0+10x90"
LEADER, STANDBY = (operator_series("leader", f'pod="{name}"') for name in "ab")
WEBHOOK, OTHER_WEBHOOK = (f'up{{job="weightcache-webhook",pod="{name}"}}' for name in "ab")
FAILED, REFUSED = (operator_series("admissions_total", f'result="{each}"') for each in ("error", "refused"))
TIME, CALLS = (operator_series(f"admission_seconds_{each}") for each in ("sum", "count"))
OK, ERROR = (operator_series("reconciles_total", f'result="{each}"') for each in ("ok", "error"))
DEGRADED, IS_READY = (
    operator_series("cache_condition", f'{CACHE},type="{each}"') for each in ("Degraded", "Ready")
)
READY, WANTED = (operator_series("cache_replicas", f'{CACHE},state="{each}"') for each in ("ready", "wanted"))
WAITING = operator_series("waiting_engines", CACHE)
FALLBACKS = f'weightcache_fallbacks_total{{{CACHE},reason="NotCached"}}'
RESTARTS = f'weightcache_engine_restarts_total{{{CACHE},reason="CoreKilled"}}'
ENGINE = 'namespace="n",pod="p"'
HAS_STANDBY = f"weightcache_standby_ready{{{ENGINE}}}"

# Each says whether the alert is firing at minute 80.
ALERT_CASES = [
    ("NoLeader", {}, True),
    ("NoLeader", {LEADER: OFF}, True),
    ("NoLeader", {LEADER: ON, STANDBY: OFF}, False),
    ("NoLeader", {LEADER: "1x78 0x5"}, False),
    ("WebhookDown", {WEBHOOK: OFF, 'up{job="weightcache-controller"}': ON}, True),
    ("WebhookDown", {WEBHOOK: OFF, OTHER_WEBHOOK: ON}, False),
    ("AdmissionErrors", {FAILED: "0x75 1x10"}, True),
    ("AdmissionErrors", {FAILED: "0x30 1x60", REFUSED: RISING}, False),
    ("AdmissionSlow", {TIME: "0+30x90", CALLS: RISING}, True),
    ("AdmissionSlow", {TIME: "0+1x90", CALLS: RISING}, False),
    ("AdmissionSlow", {TIME: OFF, CALLS: OFF}, False),
    ("ReconcileErrors", {OK: RISING, ERROR: "0+2x90"}, True),
    ("ReconcileErrors", {OK: RISING, ERROR: "0+1x90"}, False),
    ("Degraded", {DEGRADED: ON}, True),
    ("Degraded", {DEGRADED: OFF, IS_READY: ON}, False),
    ("NotReady", {READY: ON, WANTED: "2x90"}, True),
    ("NotReady", {READY: ON, WANTED: "1x50 2x40"}, False),
    ("NotReady", {READY: OFF, WANTED: OFF}, False),
    ("EnginesWaiting", {WAITING: ON}, True),
    ("EnginesWaiting", {WAITING: "0x75 3x10"}, False),
    ("Fallbacks", {FALLBACKS: "1x75 2x10"}, True),
    ("Fallbacks", {FALLBACKS: "_x75 1x10"}, True),
    ("Fallbacks", {FALLBACKS: ON}, False),
    ("Fallbacks", {FALLBACKS: "1x50 _x25 1x15"}, False),
    ("EngineRestarts", {RESTARTS: "1x75 2x10"}, True),
    ("EngineRestarts", {RESTARTS: "_x75 1x10"}, True),
    ("EngineRestarts", {RESTARTS: ON}, False),
    ("NoStandby", {HAS_STANDBY: "1x50 0x40"}, True),
    ("NoStandby", {HAS_STANDBY: "1x75 0x10"}, False),
]


@pytest.mark.parametrize(("name", "series", "fires"), ALERT_CASES)
def test_an_alert_fires_when_it_should(tmp_path, name, series, fires):
    rule = alerts()[f"WeightCache{name}"]
    named = '{cache_namespace="n",cache="c"}' if "$labels.cache" in json.dumps(rule) else "{}"
    firing = 'count by (cache_namespace, cache) (ALERTS{alertstate="firing"})'
    promtool_test(tmp_path, [rule], series, 80, {firing: [{"labels": named, "value": 1}] if fires else []})


def test_every_dashboard_query_finds_data_and_the_rules_are_well_formed(tmp_path):
    keepers = ["resident_bytes", "overhead_bytes", "leases", "stage_seconds", "hits_total", "misses_total"]
    names = [
        *(LEADER, WEBHOOK, REFUSED, OK, DEGRADED, READY, WANTED, WAITING, FALLBACKS, RESTARTS),
        *(f"weightcache_{name}{{{CACHE}}}" for name in keepers),
        HAS_STANDBY,
        *(f"weightcache_core_pause_seconds_{each}{{{ENGINE}}}" for each in ("sum", "count")),
        operator_series("api_requests_total"),
        operator_series("reconcile_seconds_bucket", 'le="+Inf"'),
        operator_series("admission_seconds_bucket", 'le="+Inf"'),
        'process_cpu_seconds_total{job="weightcache-controller"}',
        'process_resident_memory_bytes{job="weightcache-webhook"}',
    ]
    expected = {f"absent({query})": [] for query in dashboard_queries()}
    promtool_test(tmp_path, list(alerts().values()), dict.fromkeys(names, RISING), 10, expected)
    run(programs.find("promtool"), "check", "rules", tmp_path / "rules.yaml")
