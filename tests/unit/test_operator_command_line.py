"""`weightcache-operator`, up to where a program would reach for a cluster."""

import shlex
from importlib import metadata
from pathlib import Path
from unittest import mock

import pytest
from kubernetes.aio.config import kube_config

from tests.support.chart import SCOPED, container, render
from weightcache_operator import cli as command
from weightcache_operator.controller.authority import KEY_VARIABLE, Authority
from weightcache_operator.installation import Installation, SetupError

IMAGE, ROOT = "weightcache-operator:dev", "/var/lib/weightcache"
LEASE = "default/weightcache-controller"


@pytest.fixture(autouse=True)
def _no_cluster_and_no_port(monkeypatch, tmp_path):
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    monkeypatch.setattr(kube_config, "KUBE_CONFIG_DEFAULT_LOCATION", str(tmp_path / "no-kubeconfig"))
    for name in ("listeners", "signal", "logging"):
        monkeypatch.setattr(command, name, mock.Mock())


def started(words):
    """The one program that these words start, and what it is given."""
    with (
        mock.patch.object(command.handlers, "run") as controller,
        mock.patch.object(command.server, "serve") as webhook,
        mock.patch.object(command.node_agent, "run") as agent,
    ):
        command.main(words)
    programs = {"controller": controller, "webhook": webhook, "node-agent": agent}
    (call,) = ((name, *each.call_args.args) for name, each in programs.items() if each.called)
    return call


def exit_code(*words):
    with pytest.raises(SystemExit) as ended:
        command.main(words)
    return ended.value.code


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ([], ("controller", Installation(IMAGE, ROOT), LEASE)),
        (["controller"], ("controller", Installation(IMAGE, ROOT, namespaces=("team-a",)), LEASE)),
        (["webhook"], ("webhook", Installation(IMAGE), Path("/tls"), 10250)),
        (["node-agent"], ("node-agent", Path(ROOT), 50 << 30, None)),
    ],
)
def test_each_help_ends_with_an_example_that_starts_its_program(capsys, monkeypatch, words, expected):
    monkeypatch.setenv("COLUMNS", "60")
    assert exit_code(*words, "--help") == 0
    label, name, *example = shlex.split(capsys.readouterr().out.splitlines()[-1])
    assert (label, name) == ("example:", "weightcache-operator")
    assert started(example) == expected


def test_the_version_is_the_distributions(capsys, monkeypatch):
    monkeypatch.setattr(metadata, "version", {"weightcache": "1.2.3"}.get)
    assert exit_code("--version") == 0
    assert capsys.readouterr().out == "weightcache-operator 1.2.3\n"


def test_an_image_with_only_the_sources_still_starts(capsys, monkeypatch):
    monkeypatch.setattr(metadata, "version", mock.Mock(side_effect=metadata.PackageNotFoundError))
    assert exit_code("--version") == 0
    assert "run from source" in capsys.readouterr().out
    assert started(["node-agent", "--node-root=/sockets"]) == ("node-agent", Path("/sockets"), 20 << 30, None)


@pytest.mark.xdist_group("chart")
@pytest.mark.usefixtures("chart_tools")
def test_the_charts_arguments_start_each_program_with_its_values():
    objects = render(SCOPED, "imageVolumes=true", "gpu.visibleDevices=false", 'nodeAgent.folderLimit="1.5Gi"')
    watching = dict(image_volumes=True, volume_owner="wc-controller", namespaces=("a", "123"))
    for expected in (
        ("controller", Installation(IMAGE, ROOT, visible_devices=False, **watching), "system/wc-controller"),
        (
            "webhook",
            Installation(IMAGE, visible_devices=False, image_volumes=True, namespaces=("a", "123")),
            Path("/tls"),
            10250,
        ),
        ("node-agent", Path("/sockets"), 3 << 29, None),
    ):
        assert started(container(objects, expected[0])["args"]) == expected


@pytest.mark.parametrize("lease", ["name", "/name", "namespace/", "a/b/c"])
def test_a_lease_needs_a_namespace_and_a_name(capsys, lease):
    assert exit_code("controller", "--image=a", "--node-root=/a", f"--lease={lease}") == 2
    assert f"--lease: {lease!r} names no Lease: write NAMESPACE/NAME" in capsys.readouterr().err


@pytest.mark.parametrize("port", ["0", "65536", "-1", "https", ""])
def test_the_webhooks_port_is_one_that_exists(capsys, port):
    assert exit_code("webhook", "--image=a", "--tls-dir=/a", f"--port={port}") == 2
    assert f"--port: {port!r} is no port" in capsys.readouterr().err


@pytest.mark.parametrize("text", ["", "no key"])
def test_a_controller_with_no_signing_key_says_where_that_comes_from(monkeypatch, text):
    monkeypatch.setenv(KEY_VARIABLE, text)
    with pytest.raises(SetupError, match="from the Secret of make-key"):
        Authority.own()


@pytest.mark.parametrize("limit", ["0", "-1Gi", "20GB", "lots", "NaN", "Infinity", ""])
def test_a_folder_limit_is_a_size_above_nothing(capsys, tmp_path, limit):
    assert exit_code("node-agent", f"--node-root={tmp_path}", f"--folder-limit={limit}") == 2
    assert f"--folder-limit: {limit!r} is no size above 0" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "problem", "advice"),
    [
        ("controller --image=a --node-root={0}", "found no cluster", "set KUBECONFIG"),
        ("make-key a/b", "found no cluster", "set KUBECONFIG"),
        ("uninstall a/b", "found no cluster", "set KUBECONFIG"),
        ("node-agent --node-root={0}", "found no cluster", "set KUBECONFIG"),
        ("node-agent --node-root={0}/none", "--node-root {0}/none is no folder", "make it"),
        ("webhook --image=a --tls-dir={0}", "cannot load the certificate in {0}", "give --tls-dir"),
    ],
)
def test_a_program_that_cannot_start_says_why_in_one_line(tmp_path, words, problem, advice):
    (line,) = exit_code(*words.format(tmp_path).split()).splitlines()
    assert line.startswith(f"weightcache-operator: {problem.format(tmp_path)}")
    assert advice in line
