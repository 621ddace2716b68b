"""The plain manifests and the other generated files, through the real kubectl."""

import base64
import json
import os
import re
import shutil
import threading
from functools import reduce
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import yaml

from tests.support.chart import (
    MANIFESTS,
    CommandError,
    by_name,
    hook,
    of_kind,
    run,
    verify,
)
from tools import generate, reference
from tools.sandbox import programs

pytestmark = [pytest.mark.xdist_group("chart"), pytest.mark.usefixtures("chart_tools")]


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
    text = run(programs.find("kubectl"), "kustomize", folder)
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
            "PATH": f"{os.path.dirname(programs.find('kubectl'))}:{os.environ['PATH']}",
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
    table = reference.table(["Field"], reference.field_rows({"properties": {"x": field}}, ""))
    assert table.splitlines()[2:] == [f"| `x` | {cells} |"]
