"""The chart and the plain manifests, through the real helm, kubectl, openssl and promtool."""

import base64
import json
import os
import re
import shutil
import subprocess
import threading
from functools import cache, reduce
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import yaml

import generate
from sandbox import ROOT, CannotRunError, tools

CHART = ROOT / "charts/weightcache"
MANIFESTS = ROOT / "deploy/manifests"
COMPONENTS = {"controller": "controller", "webhook": "webhook", "nodeAgent": "node-agent"}
MONITORING = ("serviceMonitor", "podMonitor", "prometheusRule", "dashboard")
MONITORED = tuple(f"monitoring.{name}.enabled=true" for name in MONITORING)
SCOPED = 'namespaces=["a","123"]'
CERT_MANAGER = "webhook.certManager.enabled=true"

pytestmark = pytest.mark.xdist_group("chart")
needs_promtool = pytest.mark.skipif(not shutil.which("promtool"), reason="promtool is not on PATH")


class CommandError(Exception):
    pass


@pytest.fixture(autouse=True)
def programs(unavailable):
    try:
        tools.find("helm"), tools.find("kubectl")
    except CannotRunError as error:
        unavailable(str(error))


def run(*command, **variables):
    environment = os.environ | {"KUBECONFIG": os.devnull} | variables
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    if done.returncode:
        raise CommandError(done.stdout + done.stderr)
    return done.stdout


def helm(*command, settings, namespace="system"):
    """Each setting is PATH=JSON."""
    flags = [f"--set-json={setting}" for setting in settings]
    return run(tools.find("helm"), *command, "wc", CHART, f"--namespace={namespace}", *flags)


def by_name(text):
    objects = [each for each in yaml.safe_load_all(text) if each]
    keys = [(each["kind"], each["metadata"]["name"], each["metadata"].get("namespace")) for each in objects]
    assert len(set(keys)) == len(keys)
    return dict(zip(keys, objects, strict=True))


@cache
def render(*settings, namespace="system"):
    return by_name(helm("template", settings=settings, namespace=namespace))


def of_kind(objects, *kinds):
    return [each for each in objects.values() if each["kind"] in kinds]


def pod(objects, component):
    kind = "DaemonSet" if component == "node-agent" else "Deployment"
    return objects[kind, f"wc-{component}", "system"]["spec"]["template"]


def container(objects, component):
    return pod(objects, component)["spec"]["containers"][0]


def hook(objects):
    return of_kind(objects, "MutatingWebhookConfiguration")[0]["webhooks"][0]


def selected(objects, labels):
    """The components whose pods have these labels."""
    pods = {name: pod(objects, name)["metadata"]["labels"] for name in COMPONENTS.values()}
    return [name for name, present in pods.items() if labels.items() <= present.items()]


def verify(secret, host, folder):
    for name in ("ca.crt", "tls.crt", "tls.key"):
        (folder / name).write_bytes(base64.b64decode(secret["data"][name]))
    flags = ["-purpose", "sslserver", "-verify_hostname", host, "-CAfile", folder / "ca.crt"]
    run("openssl", "verify", *flags, folder / "tls.crt")
    public = run("openssl", "pkey", "-pubout", "-in", folder / "tls.key")
    assert public == run("openssl", "x509", "-noout", "-pubkey", "-in", folder / "tls.crt")


# Values


@pytest.mark.parametrize(
    "setting",
    [
        "replicas=2",
        "webhook.replica=2",
        "controller.replicas=0",
        'image.pullPolicy="Sometimes"',
        'image.repository=""',
        'imagePullSecrets=["registry"]',
        'namespaces="a"',
        'namespaces=["a","a"]',
        'namespaces=["Team_A"]',
        'gpu.deviceClass=""',
        'gpu.visibleDevices="no"',
        'nodeAgent.root="/var/lib"',
        'nodeAgent.folderLimit="20GB"',
        'nodeAgent.folderLimit="0"',
        'nodeAgent.tolerations=[{"effect":"Never"}]',
        'controller.resources={"request":{}}',
        'controller.resources.limits={"memory":"lots"}',
        'controller.affinity={"node":{}}',
        'controller.podAnnotations={"port":8081}',
        'webhook.podLabels={"weightcache.io/cache":"a"}',
        'webhook.podLabels={"app.kubernetes.io/component":"other"}',
        'webhook.certManager.issuerRef={"kind":"Issuer"}',
        "networkPolicy.metricsFrom=[{}]",
        "networkPolicy.apiServerPorts=[70000]",
        'monitoring.podMonitor.interval="often"',
    ],
)
def test_the_schema_rejects_nonsense(setting):
    with pytest.raises(CommandError, match="specifications of the schema"):
        render(setting)


def test_every_value_is_described_and_no_group_takes_unknown_ones():
    schema = json.loads((CHART / "values.schema.json").read_text())

    def check(node, path):
        target = schema["definitions"].get(node.get("$ref", "").rpartition("/")[2], node)
        assert not path or node.get("description") or target.get("description"), path
        target = target.get("items", target)
        for name, child in target.get("properties", {}).items():
            assert target["additionalProperties"] is False, path
            check(child, f"{path}.{name}")

    check(schema, "")


def test_default_arguments():
    image, device = "--image=weightcache-operator:dev", "--device-class=gpu.nvidia.com"
    assert {name: container(render(), name)["args"] for name in COMPONENTS.values()} == {
        "controller": [
            *("controller", image, "--node-root=/var/lib/weightcache"),
            *("--volume-owner=wc-controller", "--lease=system/wc-controller", device),
        ],
        "webhook": ["webhook", image, "--tls-dir=/tls", device],
        "node-agent": ["node-agent", "--node-root=/sockets", "--folder-limit=20Gi"],
    }


def test_values_reach_every_container_that_needs_them():
    objects = render(
        'image={"repository":"example.test/op","tag":"7","pullPolicy":"Always"}',
        'imagePullSecrets=[{"name":"registry"}]',
        'gpu={"deviceClass":"gpu.example.test","visibleDevices":false}',
        'nodeAgent={"root":"/mnt/weightcache","folderLimit":"1.5Gi"}',
    )
    for name in COMPONENTS.values():
        assert container(objects, name)["image"] == "example.test/op:7"
        assert container(objects, name)["imagePullPolicy"] == "Always"
        assert pod(objects, name)["spec"]["imagePullSecrets"] == [{"name": "registry"}]
    for name in ("controller", "webhook"):
        wanted = {"--image=example.test/op:7", "--device-class=gpu.example.test", "--no-visible-devices"}
        assert wanted <= set(container(objects, name)["args"])
        assert ("*", "resource.k8s.io/deviceclasses/gpu.example.test", "get") in granted(objects, name)
    assert "--node-root=/mnt/weightcache" in container(objects, "controller")["args"]
    assert pod(objects, "node-agent")["spec"]["volumes"][0]["hostPath"]["path"] == "/mnt/weightcache"
    assert "--folder-limit=1.5Gi" in container(objects, "node-agent")["args"]


@pytest.mark.parametrize(("key", "name"), COMPONENTS.items())
def test_a_components_settings_change_its_pods_alone(key, name):
    placement = {
        "nodeSelector": {"kubernetes.io/os": "linux", "pool": "a"},
        "tolerations": [{"key": "pool", "operator": "Exists"}],
        "affinity": {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": []}},
        "priorityClassName": "high",
    }
    others = {"podAnnotations": {"a": "1"}, "podLabels": {"b": "2"}, "resources": {"limits": {"cpu": 2}}}
    objects = render(f"{key}={json.dumps(placement | others)}")
    changed = pod(objects, name)
    assert {field: changed["spec"][field] for field in placement} == placement
    assert changed["metadata"]["annotations"] == {"a": "1"}
    assert changed["metadata"]["labels"] == pod(render(), name)["metadata"]["labels"] | {"b": "2"}
    assert container(objects, name)["resources"]["limits"] == {"cpu": 2}
    assert [each for each in COMPONENTS.values() if pod(objects, each) != pod(render(), each)] == [name]


def test_selectors_stay_as_they_are_since_an_upgrade_cannot_change_them():
    for name in COMPONENTS.values():
        kind = "DaemonSet" if name == "node-agent" else "Deployment"
        assert render()[kind, f"wc-{name}", "system"]["spec"]["selector"]["matchLabels"] == {
            "app.kubernetes.io/name": "weightcache",
            "app.kubernetes.io/instance": "wc",
            "app.kubernetes.io/component": name,
        }


@pytest.mark.parametrize(
    ("settings", "replicas", "guarded"),
    [
        ((), [1, 2], "webhook"),
        (("controller.replicas=3", "webhook.replicas=1"), [3, 1], "controller"),
    ],
)
def test_only_several_replicas_get_a_disruption_budget(settings, replicas, guarded):
    objects = render(*settings)
    assert [each["spec"]["replicas"] for each in of_kind(objects, "Deployment")] == replicas
    (budget,) = of_kind(objects, "PodDisruptionBudget")
    assert budget["spec"]["maxUnavailable"] == 1
    assert selected(objects, budget["spec"]["selector"]["matchLabels"]) == [guarded]
    (spread,) = pod(objects, guarded)["spec"]["topologySpreadConstraints"]
    assert selected(objects, spread["labelSelector"]["matchLabels"]) == [guarded]


def test_the_notes_follow_the_values():
    def notes(*settings):
        return helm("install", "--dry-run=client", settings=settings).partition("\nNOTES:")[2]

    plain = notes()
    unusual = notes(SCOPED, "webhook.replicas=1", 'imagePullSecrets=[{"name":"a"}]', MONITORED[2])
    assert "other than kube-system and system:" in plain
    for text in ("in a or 123:", "one replica", "pull secret", "ServiceMonitor is off"):
        assert text in unusual
        assert text not in plain


# Access


def allowed(role):
    for rule in role["rules"]:
        for group in rule["apiGroups"]:
            for resource in rule["resources"]:
                for name in rule.get("resourceNames", [""]):
                    what = "/".join(filter(None, [group, resource, name]))
                    yield from ((what, verb) for verb in rule["verbs"])


def granted(objects, component):
    """What its pods may do, as (namespace or *, resource, verb)."""
    name = pod(objects, component)["spec"]["serviceAccountName"]
    assert ("ServiceAccount", name, "system") in objects
    found = set()
    for binding in of_kind(objects, "RoleBinding", "ClusterRoleBinding"):
        if {"kind": "ServiceAccount", "name": name, "namespace": "system"} in binding["subjects"]:
            where = binding["metadata"].get("namespace")
            role = objects[binding["roleRef"]["kind"], binding["roleRef"]["name"], where]
            found |= {(where or "*", *each) for each in allowed(role)}
    return found


def grants(namespaces, rules):
    return {(at, what, verb) for at in namespaces for what, verbs in rules.items() for verb in verbs.split()}


@pytest.mark.parametrize(("settings", "scope"), [((), ["*"]), ((SCOPED,), ["a", "123"])])
def test_each_component_may_do_exactly_what_it_needs(settings, scope):
    objects = render(*settings)
    device_class = {"resource.k8s.io/deviceclasses/gpu.nvidia.com": "get"}
    cluster = {
        "persistentvolumes": "list watch create delete",
        "nodes": "get",
        "rbac.authorization.k8s.io/clusterroles/wc-controller": "get",
    }
    namespaced = {
        "weightcache.io/weightcaches": "get list watch",
        "weightcache.io/weightcaches/status": "update",
        "pods": "list watch create patch delete",
        "pods/status": "patch",
        "pods/eviction": "create",
        "events": "create",
        "secrets": "create",
        "persistentvolumeclaims": "get list watch create patch",
        "resource.k8s.io/resourceclaims": "list create delete",
        "resource.k8s.io/resourceclaimtemplates": "create",
        "apps/replicasets": "get",
    }
    lease = {"coordination.k8s.io/leases": "create", "coordination.k8s.io/leases/wc-controller": "get update"}
    assert granted(objects, "controller") == (
        grants(["*"], cluster | device_class) | grants(scope, namespaced) | grants(["system"], lease)
    )
    assert granted(objects, "webhook") == (
        grants(["*"], device_class) | grants(scope, {"weightcache.io/weightcaches": "get"})
    )
    assert granted(objects, "node-agent") == grants(["*"], {"persistentvolumes": "list watch"})
    assert ("ClusterRole", "wc-controller", None) in objects  # it owns the volumes


@pytest.mark.parametrize("settings", [(), ('namespaces=["system"]', CERT_MANAGER, *MONITORED)])
def test_no_role_has_a_wildcard_or_reads_secrets(settings):
    rights = {each for role in of_kind(render(*settings), "Role", "ClusterRole") for each in allowed(role)}
    assert not [each for each in rights if "*" in "".join(each)]
    assert {verb for what, verb in rights if what.startswith("secrets")} == {"create"}


def test_viewers_read_and_editors_write():
    def gains(built_in):
        label = f"rbac.authorization.k8s.io/aggregate-to-{built_in}"
        roles = of_kind(render(), "ClusterRole")
        return {each for role in roles if label in role["metadata"]["labels"] for each in allowed(role)}

    caches = "weightcache.io/weightcaches"
    assert {verb for _, verb in gains("view")} == {"get", "list", "watch"}
    assert {(caches, "list"), (f"{caches}/scale", "get")} <= gains("view")
    for built_in in ("edit", "admin"):
        assert {(caches, "create"), (caches, "delete"), (f"{caches}/scale", "patch")} <= gains(built_in)
        assert {what for what, _ in gains(built_in)} == {caches, f"{caches}/scale"}


@pytest.mark.parametrize(
    ("settings", "namespace", "operator", "values"),
    [
        ((), "system", "NotIn", ["kube-system", "system"]),
        ((), "default", "NotIn", ["kube-system"]),
        ((SCOPED,), "system", "In", ["a", "123"]),
    ],
)
def test_the_webhook_is_called_for_these_namespaces(settings, namespace, operator, values):
    assert hook(render(*settings, namespace=namespace))["namespaceSelector"] == {
        "matchExpressions": [{"key": "kubernetes.io/metadata.name", "operator": operator, "values": values}]
    }


def test_the_controller_is_told_its_namespaces():
    assert {"--namespace=a", "--namespace=123"} <= set(container(render(SCOPED), "controller")["args"])


def peers(objects, component, direction, port):
    """Who may use this TCP port: "any", or a list."""
    policy = objects["NetworkPolicy", f"wc-{component}", "system"]["spec"]
    assert selected(objects, policy["podSelector"]["matchLabels"]) == [component]
    assert direction.title() in policy["policyTypes"]
    for rule in policy.get(direction, []):
        if any(each["protocol"] == "TCP" and each.get("port", port) == port for each in rule["ports"]):
            return rule.get("from") or rule.get("to") or "any"
    return []


def test_network_policies_let_through_what_the_operator_needs():
    scraper = [{"namespaceSelector": {"matchLabels": {"team": "metrics"}}}]
    tight = render(f"networkPolicy.metricsFrom={json.dumps(scraper)}", "networkPolicy.apiServerPorts=[6443]")
    for objects in (render(), tight):
        assert peers(objects, "webhook", "ingress", 9443) == "any"
        assert peers(objects, "controller", "egress", 7480) == "any"
        assert {peers(objects, name, "egress", 6443) for name in COMPONENTS.values()} == {"any"}
        assert peers(objects, "controller", "ingress", 9443) == []
        assert peers(objects, "node-agent", "ingress", 8081) == []
    for name in ("controller", "webhook"):
        assert peers(render(), name, "ingress", 8081) == "any"
        assert peers(tight, name, "ingress", 8081) == scraper
        assert peers(tight, name, "ingress", 8080) == "any"
        assert peers(tight, name, "egress", 80) == []
    assert not of_kind(render("networkPolicy.enabled=false"), "NetworkPolicy")


# Certificates


def mounted_secret(objects):
    return pod(objects, "webhook")["spec"]["volumes"][0]["secret"]["secretName"]


def test_the_api_server_can_trust_the_charts_own_certificate(tmp_path):
    objects = render()
    secret = objects["Secret", mounted_secret(objects), "system"]
    assert hook(objects)["clientConfig"]["caBundle"] == secret["data"]["ca.crt"]
    verify(secret, "wc-webhook.system.svc", tmp_path)
    assert not of_kind(objects, "Certificate", "Issuer")


def served_certificate(objects):
    annotations = objects["MutatingWebhookConfiguration", "wc-webhook", None]["metadata"]["annotations"]
    namespace, name = annotations["cert-manager.io/inject-ca-from"].split("/")
    certificate = objects["Certificate", name, namespace]["spec"]
    assert certificate["secretName"] == mounted_secret(objects)
    assert certificate["dnsNames"] == ["wc-webhook.system.svc"]
    assert not of_kind(objects, "Secret")
    assert "caBundle" not in hook(objects)["clientConfig"]
    return certificate


def test_cert_manager_signs_with_a_self_signed_ca():
    objects = render(CERT_MANAGER)
    issuer = objects["Issuer", served_certificate(objects)["issuerRef"]["name"], "system"]["spec"]
    (ca,) = (each["spec"] for each in of_kind(objects, "Certificate") if each["spec"].get("isCA"))
    assert issuer["ca"]["secretName"] == ca["secretName"]
    assert objects["Issuer", ca["issuerRef"]["name"], "system"]["spec"] == {"selfSigned": {}}


def test_cert_manager_signs_with_your_issuer():
    issuer = {"kind": "ClusterIssuer", "name": "internal"}
    objects = render(CERT_MANAGER, f"webhook.certManager.issuerRef={json.dumps(issuer)}")
    assert served_certificate(objects)["issuerRef"] == issuer
    assert len(of_kind(objects, "Certificate", "Issuer")) == 1


# Monitoring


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
    """The rows of the tables under a heading of docs/monitoring.md, for each name in their first cells."""
    section = (ROOT / "docs/monitoring.md").read_text().split(f"\n## {heading}\n")[1].split("\n## ")[0]
    rows = re.findall(r"^\| (`.*?) \|(.*)", section, re.MULTILINE)
    return {name: rest for first, rest in rows for name in re.findall(r"`(\w+)`", first)}


def test_alerts_and_panels_use_only_documented_metrics():
    known = {"up", "process_cpu_seconds_total", "process_resident_memory_bytes"}
    known |= {f"weightcache_{name}" for name in documented("Keepers' metrics")}
    for name, text in documented("The operator's metrics").items():
        suffixes = ["_bucket", "_sum", "_count"] if "histogram" in text else [""]
        known |= {f"weightcache_operator_{name}{suffix}" for suffix in suffixes}
    for query in [*dashboard_queries(), *(rule["expr"] for rule in alerts().values())]:
        bare = re.sub(r"\{.*?\}|\[.*?\]|by \(.*?\)|\w+\(", " ", query)
        used = set(re.findall(r"\b[a-z_]\w*", bare)) - {"sum", "max", "count", "or", "unless", "offset"}
        assert used, query
        assert used <= known, query


def test_every_alert_is_documented_and_tried():
    assert alerts().keys() == documented("Alerts").keys()
    for fires in (True, False):
        assert {f"WeightCache{case[0]}" for case in ALERT_CASES if case[2] == fires} == alerts().keys()


def promtool_test(folder, rules, series, minute, expected):
    """`expected` gives each query's samples at that minute, and `series` one value a minute."""
    (folder / "rules.yaml").write_text(json.dumps({"groups": [{"name": "all", "rules": rules}]}))
    run("promtool", "check", "rules", folder / "rules.yaml")
    case = {
        "interval": "1m",
        "input_series": [{"series": name, "values": values} for name, values in series.items()],
        "promql_expr_test": [
            {"expr": query, "eval_time": f"{minute}m", "exp_samples": samples}
            for query, samples in expected.items()
        ],
    }
    (folder / "test.yaml").write_text(json.dumps({"rule_files": ["rules.yaml"], "tests": [case]}))
    run("promtool", "test", "rules", folder / "test.yaml")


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
]


@needs_promtool
@pytest.mark.parametrize(("name", "series", "fires"), ALERT_CASES)
def test_an_alert_fires_when_it_should(tmp_path, name, series, fires):
    rule = alerts()[f"WeightCache{name}"]
    named = '{cache_namespace="n",cache="c"}' if "$labels.cache" in json.dumps(rule) else "{}"
    firing = 'count by (cache_namespace, cache) (ALERTS{alertstate="firing"})'
    promtool_test(tmp_path, [rule], series, 80, {firing: [{"labels": named, "value": 1}] if fires else []})


@needs_promtool
def test_every_dashboard_query_finds_data(tmp_path):
    keepers = ["resident_bytes", "overhead_bytes", "leases", "stage_seconds", "hits_total", "misses_total"]
    names = [
        *(LEADER, WEBHOOK, REFUSED, OK, DEGRADED, READY, WANTED, WAITING, FALLBACKS),
        *(f"weightcache_{name}{{{CACHE}}}" for name in keepers),
        operator_series("api_requests_total"),
        operator_series("reconcile_seconds_bucket", 'le="+Inf"'),
        operator_series("admission_seconds_bucket", 'le="+Inf"'),
        'process_cpu_seconds_total{job="weightcache-controller"}',
        'process_resident_memory_bytes{job="weightcache-webhook"}',
    ]
    expected = {f"absent({query})": [] for query in dashboard_queries()}
    promtool_test(tmp_path, list(alerts().values()), dict.fromkeys(names, RISING), 10, expected)


# Plain manifests


def test_the_plain_manifests_are_current_and_hold_no_secret():
    for path, content in generate.manifest_files().items():
        assert path.read_bytes() == content, "run `make generate`"
        assert not of_kind(by_name(content), "Secret", "CustomResourceDefinition")


@pytest.mark.parametrize("overlay", [False, True])
def test_kustomize_changes_the_image_everywhere(tmp_path, overlay):
    base = shutil.copytree(MANIFESTS, tmp_path / "base")
    folder = tmp_path if overlay else base
    settings = (
        {"resources": ["base"]} if overlay else yaml.safe_load((base / "kustomization.yaml").read_text())
    )
    settings["images"] = [{"name": "weightcache-operator", "newName": "example.test/op", "newTag": "7"}]
    (folder / "kustomization.yaml").write_text(json.dumps(settings))
    text = run(tools.find("kubectl"), "kustomize", folder)
    assert "weightcache-operator" not in text
    first, second = of_kind(by_name(text), "Deployment")
    for deployment in (first, second):
        (found,) = deployment["spec"]["template"]["spec"]["containers"]
        assert found["image"] == "example.test/op:7"
        assert "--image=$(OPERATOR_IMAGE)" in found["args"]
        assert {"name": "OPERATOR_IMAGE", "value": "example.test/op:7"} in found["env"]


class StandInApi(BaseHTTPRequestHandler):
    """As much of an API server as kubectl needs for certificate.sh. Objects are kept by their paths."""

    def do_GET(self):
        found = self.server.objects.get(self.path.partition("?")[0])
        missing = {
            "apiVersion": "v1",
            "kind": "Status",
            "status": "Failure",
            "reason": "NotFound",
            "code": 404,
        }
        self.answer(200 if found else 404, found or missing | {"message": "not found"})

    def do_POST(self):
        body = self.body()
        if "protobuf" in self.headers["Content-Type"]:  # kubectl 1.32 and newer
            files = re.findall(rb"(?s)(\w+\.\w+)\x12..(-----BEGIN.*?END [A-Z ]+-----\n)", body)
            data = {name.decode(): base64.b64encode(content).decode() for name, content in files}
            metadata = {"name": re.search(rb"weightcache[-\w]*", body)[0].decode()}
            created = {"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "data": data}
        else:
            created = json.loads(body)
        self.server.objects[f"{self.path.partition('?')[0]}/{created['metadata']['name']}"] = created
        self.answer(201, created)

    def do_PATCH(self):
        found = self.server.objects[self.path.partition("?")[0]]
        for change in json.loads(self.body()):
            *parents, field = (int(key) if key.isdigit() else key for key in change["path"].split("/")[1:])
            reduce(lambda at, key: at[key], parents, found)[field] = change["value"]
        self.answer(200, found)

    def body(self):
        return self.rfile.read(int(self.headers["Content-Length"]))

    def answer(self, code, body):
        self.send_response(code)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())


ADMISSION = "admissionregistration.k8s.io"
CONFIGURATION = f"/apis/{ADMISSION}/v1/mutatingwebhookconfigurations/weightcache-webhook"


@pytest.fixture
def stand_in_cluster(tmp_path):
    """Its objects, and a function that runs certificate.sh against it."""

    def resources(version, kind, namespaced):
        names = {"name": f"{kind.lower()}s", "singularName": kind.lower(), "kind": kind}
        return {"groupVersion": version, "resources": [names | {"namespaced": namespaced, "verbs": ["get"]}]}

    version = {"groupVersion": f"{ADMISSION}/v1", "version": "v1"}
    with HTTPServer(("127.0.0.1", 0), StandInApi) as server:
        server.objects = {
            "/api": {"versions": ["v1"]},
            "/apis": {"groups": [{"name": ADMISSION, "versions": [version], "preferredVersion": version}]},
            "/api/v1/namespaces/weightcache-system": {"apiVersion": "v1", "kind": "Namespace"},
            "/api/v1": resources("v1", "Secret", True),
            f"/apis/{ADMISSION}/v1": resources(f"{ADMISSION}/v1", "MutatingWebhookConfiguration", False),
        }
        config = {
            "clusters": [{"name": "c", "cluster": {"server": f"http://127.0.0.1:{server.server_port}"}}],
            "contexts": [{"name": "c", "context": {"cluster": "c"}}],
            "current-context": "c",
        }
        (tmp_path / "config").write_text(json.dumps(config))
        variables = {
            "KUBECONFIG": str(tmp_path / "config"),
            "KUBECACHEDIR": str(tmp_path / "discovery"),
            "PATH": f"{os.path.dirname(tools.find('kubectl'))}:{os.environ['PATH']}",
        }
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server.objects, lambda: run(MANIFESTS / "certificate.sh", **variables)
        server.shutdown()


def test_the_script_makes_a_certificate_once(stand_in_cluster, tmp_path):
    objects, script = stand_in_cluster
    with pytest.raises(CommandError, match="not found"):
        script()  # before the manifests are applied
    assert not [path for path in objects if "secrets" in path]

    applied = by_name((MANIFESTS / "operator.yaml").read_text())
    (objects[CONFIGURATION],) = of_kind(applied, "MutatingWebhookConfiguration")
    webhook = applied["Deployment", "weightcache-webhook", "weightcache-system"]["spec"]["template"]["spec"]
    path = f"/api/v1/namespaces/weightcache-system/secrets/{webhook['volumes'][0]['secret']['secretName']}"
    script()
    secret = objects[path]
    verify(secret, "weightcache-webhook.weightcache-system.svc", tmp_path)
    assert hook(applied)["clientConfig"].pop("caBundle") == secret["data"]["ca.crt"]
    script()
    assert objects[path] is secret
    assert hook(applied)["clientConfig"]["caBundle"] == secret["data"]["ca.crt"]

    del secret["data"]["ca.crt"]
    with pytest.raises(CommandError, match=r"has no ca\.crt"):
        script()


# The reference page


@pytest.mark.parametrize(
    ("field", "cells"),
    [
        ({}, "any |  | "),
        ({"x-kubernetes-int-or-string": True}, "integer or string |  | "),
        ({"type": "integer", "minimum": 0, "default": 0}, "integer, at least 0 | 0 | "),
        ({"type": "integer", "maximum": 8}, "integer, at most 8 |  | "),
        ({"type": "integer", "minimum": 0, "maximum": 8}, "integer, 0 to 8 |  | "),
        ({"type": "boolean", "default": False, "description": "a|b"}, r"boolean | false | a\|b"),
    ],
)
def test_the_reference_page_takes_any_field(field, cells):
    assert list(generate.rows({"properties": {"x": field}}, "")) == [f"| `x` | {cells} |"]
