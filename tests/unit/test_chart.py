"""The chart, through the real helm and openssl."""

import json

import pytest

from tests.support.chart import (
    CERT_MANAGER,
    CHART,
    COMPONENTS,
    MONITORED,
    SCOPED,
    CommandError,
    by_name,
    container,
    helm,
    hook,
    of_kind,
    pod,
    render,
    selected,
    verify,
)

pytestmark = [pytest.mark.xdist_group("chart"), pytest.mark.usefixtures("chart_tools")]


@pytest.mark.parametrize(
    "setting",
    [
        "replicas=2",
        "webhook.replica=2",
        "webhook.port=443",
        "webhook.port=8080",
        "controller.replicas=0",
        'image.pullPolicy="Sometimes"',
        'image.repository=""',
        'imagePullSecrets=["registry"]',
        'namespaces="a"',
        'namespaces=["a","a"]',
        'namespaces=["Team_A"]',
        'imageVolumes="false"',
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
        "webhook": ["webhook", image, "--tls-dir=/tls", "--port=10250", device],
        "node-agent": ["node-agent", "--node-root=/sockets", "--folder-limit=20Gi"],
    }


def test_values_reach_every_container_that_needs_them():
    objects = render(
        'image={"repository":"example.test/op","tag":"7","pullPolicy":"Always"}',
        'imagePullSecrets=[{"name":"registry"}]',
        "imageVolumes=true",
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
        assert "--image-volumes" in container(objects, name)["args"]
        assert "--no-image-volumes" in container(render("imageVolumes=false"), name)["args"]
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
    assert "Before you uninstall, take the label" in plain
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
    routes = {
        "resource.k8s.io/deviceclasses/gpu.nvidia.com": "get",
        "nvidia.com/clusterpolicies": "list",
        "node.k8s.io/runtimeclasses/nvidia-cdi": "get",
    }
    cluster = {
        "persistentvolumes": "list watch create delete",
        "nodes": "get list",
        "resource.k8s.io/resourceslices": "list",
        "rbac.authorization.k8s.io/clusterroles/wc-controller": "get",
    }
    namespaced = {
        "weightcache.io/weightcaches": "get list watch create delete",
        "weightcache.io/weightcaches/status": "update",
        "pods": "list watch create patch delete",
        "pods/status": "patch",
        "pods/resize": "patch",
        "pods/eviction": "create",
        "events": "create",
        "secrets": "create",
        "persistentvolumeclaims": "get list watch create patch",
        "namespaces": "get",
        "resourcequotas": "list",
        "resource.k8s.io/resourceclaims": "list create delete",
        "resource.k8s.io/resourceclaimtemplates": "create",
        "policy/poddisruptionbudgets": "create delete",
        "networking.k8s.io/networkpolicies": "list create delete",
        "apps/deployments": "get patch",
        "apps/statefulsets": "get patch",
        "leaderworkerset.x-k8s.io/leaderworkersets": "get patch",
    }
    lease = {"coordination.k8s.io/leases": "create", "coordination.k8s.io/leases/wc-controller": "get update"}
    at_home = {"secrets": "create"}
    in_an_uninstall = {"pods": "list create delete"}
    assert granted(objects, "controller") == (
        grants(["*"], cluster | routes)
        | grants(scope, namespaced)
        | grants(["system"], lease | at_home | in_an_uninstall)
    )
    read = {"weightcache.io/weightcaches": "get list watch", "resource.k8s.io/resourceclaimtemplates": "get"}
    assert granted(objects, "webhook") == grants(["*"], routes) | grants(scope, read)
    assert granted(objects, "node-agent") == grants(["*"], {"persistentvolumes": "list watch"})
    for kind in ("Role", "RoleBinding", "Job"):
        assert (
            objects[kind, "wc-uninstall", "system"]["metadata"]["annotations"]["helm.sh/hook"] == "pre-delete"
        )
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
        assert peers(objects, "webhook", "ingress", 10250) == "any"
        assert peers(objects, "controller", "egress", 7480) == "any"
        assert {peers(objects, name, "egress", 6443) for name in COMPONENTS.values()} == {"any"}
        assert peers(objects, "controller", "ingress", 10250) == []
        assert peers(objects, "node-agent", "ingress", 8081) == []
    for name in ("controller", "webhook"):
        assert peers(render(), name, "ingress", 8081) == "any"
        assert peers(tight, name, "ingress", 8081) == scraper
        assert peers(tight, name, "ingress", 8080) == "any"
        assert peers(tight, name, "egress", 80) == []
    without = render("networkPolicy.enabled=false")
    assert not of_kind(without, "NetworkPolicy")
    assert "--no-network-policies" in container(without, "controller")["args"]
    assert ("*", "networking.k8s.io/networkpolicies", "create") not in granted(without, "controller")


@pytest.mark.parametrize(
    ("settings", "port"), [((), 10250), (("webhook.port=null",), 10250), (("webhook.port=8443",), 8443)]
)
def test_the_api_server_reaches_the_webhooks_port_and_that_of_the_last_release(settings, port):
    objects = render(*settings)
    (served,) = objects["Service", "wc-webhook", "system"]["spec"]["ports"]
    assert served["targetPort"] == "https"  # the last release's name for its 9443
    assert {"name": "https", "containerPort": port} in container(objects, "webhook")["ports"]
    assert f"--port={port}" in container(objects, "webhook")["args"]
    assert [peers(objects, "webhook", "ingress", at) for at in (port, 9443, 9444)] == ["any", "any", []]


# Certificates


def mounted_secret(objects):
    return pod(objects, "webhook")["spec"]["volumes"][0]["secret"]["secretName"]


def test_the_api_server_can_trust_the_charts_own_certificate(tmp_path):
    objects = render()
    secret = objects["Secret", mounted_secret(objects), "system"]
    assert hook(objects)["clientConfig"]["caBundle"] == secret["data"]["ca.crt"]
    verify(secret, "wc-webhook.system.svc", tmp_path)
    assert not of_kind(objects, "Certificate", "Issuer")


def test_on_openshift_only_the_node_agent_names_its_user_or_gets_more_rights():
    objects = by_name(helm("template", "--api-versions=security.openshift.io/v1", settings=()))
    specs = [each["spec"]["template"]["spec"] for each in of_kind(objects, "Deployment", "DaemonSet", "Job")]
    containers = [each for spec in specs for each in (*spec.get("initContainers", ()), *spec["containers"])]
    assert [each["name"] for each in containers if "runAsUser" in each["securityContext"]] == ["node-agent"]
    roles = of_kind(objects, "ClusterRole", "Role")
    assert [each["metadata"]["name"] for each in roles if "openshift" in str(each)] == ["wc-node-agent"]
    agent = container(objects, "node-agent")
    assert agent["securityContext"]["seLinuxOptions"] == {"type": "spc_t"}
    assert "--selinux-label=system_u:object_r:container_file_t:s0" in agent["args"]
    assert "selinux" not in str(container(render(), "node-agent")).lower()


def test_the_webhook_is_called_after_kserves_whatever_the_release_is_called():
    (ours,) = of_kind(render(), "MutatingWebhookConfiguration")
    assert ours["metadata"]["name"] == "weightcache-wc-webhook"  # the API server goes by name


def served_certificate(objects):
    (configuration,) = of_kind(objects, "MutatingWebhookConfiguration")
    annotations = configuration["metadata"]["annotations"]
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
