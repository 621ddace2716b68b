"""Renders the chart with the real helm."""

import base64
import os
import subprocess
from functools import cache

import yaml

from tools.sandbox import ROOT, programs

CHART = ROOT / "charts/weightcache"
MANIFESTS = ROOT / "deploy/manifests"
COMPONENTS = {"controller": "controller", "webhook": "webhook", "nodeAgent": "node-agent"}
MONITORING = ("serviceMonitor", "podMonitor", "prometheusRule", "dashboard")
MONITORED = tuple(f"monitoring.{name}.enabled=true" for name in MONITORING)
SCOPED = 'namespaces=["a","123"]'
CERT_MANAGER = "webhook.certManager.enabled=true"


class CommandError(Exception):
    pass


def run(*command, **variables):
    environment = os.environ | {"KUBECONFIG": os.devnull} | variables
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    if done.returncode:
        raise CommandError(done.stdout + done.stderr)
    return done.stdout


def helm(*command, settings, namespace="system"):
    """Each setting is PATH=JSON."""
    flags = [f"--set-json={setting}" for setting in settings]
    return run(programs.find("helm"), *command, "wc", CHART, f"--namespace={namespace}", *flags)


def by_name(text):
    objects = [each for each in yaml.load_all(text, yaml.CSafeLoader) if each]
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
