"""The operator's extra alone, which brings no torch."""

import base64
import json
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from tests.install.containers import Container
from tests.install.environments import requirement

KUBECONFIG = """
current-context: here
contexts: [{name: here, context: {cluster: stand-in}}]
clusters: [{name: stand-in, cluster: {server: "http://127.0.0.1:6443"}}]
"""
CERTIFICATE = (
    "openssl req -x509 -newkey rsa:2048 -nodes -keyout tls.key -out tls.crt"
    " -subj /CN=webhook -addext subjectAltName=IP:127.0.0.1"
)


@pytest.fixture(scope="module")
def environment(fresh, wheel):
    return fresh("operator", requirement(wheel.as_uri(), "operator"))


def test_its_programs_import_with_no_torch(environment):
    assert environment.has("kopf")
    assert not environment.has("torch")
    assert "{controller,webhook,node-agent,make-key,uninstall}" in environment.run(
        "weightcache-operator", "--help"
    )


@pytest.mark.usefixtures("as_root")  # its ports are fixed, so it gets a network of its own
def test_the_webhook_starts_wires_a_pod_and_stops(environment, tmp_path):
    given = tmp_path / "given"
    given.mkdir()
    subprocess.run(CERTIFICATE.split(), cwd=given, check=True, capture_output=True)
    (given / "tls.key").chmod(0o644)
    (given / "kubeconfig").write_text(KUBECONFIG)
    shutil.copy(Path(__file__).with_name("ask_webhook.py"), given)
    command = ["weightcache-operator", "webhook", "--image=operator:1", "--tls-dir=/given"]
    settings = dict(user="65532:65532", env={"KUBECONFIG": "/given/kubeconfig"}, files={"/given": given})

    with Container(tmp_path / "root", environment, command, **settings, volumes={}) as webhook:
        assert webhook.get(8080, "/healthz") == "ok"
        answer = webhook.execute("python", "/given/ask_webhook.py", "/given/tls.crt").stdout
        assert webhook.stop(signal.SIGTERM) == 0

    response = json.loads(answer)["response"]
    assert response["allowed"], response
    added = {each["path"]: each["value"] for each in json.loads(base64.b64decode(response["patch"]))}
    assert added["/spec"]["readinessGates"] == [{"conditionType": "weightcache.io/ready"}]
    assert added["/spec"]["initContainers"][0]["image"] == "operator:1"
