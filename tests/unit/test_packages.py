"""How our packages reach an engine pod, and its image's own PYTHONPATH with them."""

import copy
import subprocess
import sys

import pytest

from tests.support.snapshots import cache, engine_body, replica, snapshot, wire
from weightcache_operator.decisions.status import decide_status

COPIER, READER = "weightcache-packages", "weightcache-path-1"


def reporting(*messages, generation=3):
    """A cache whose daemon pods' init containers ended with these. None is one that has not."""
    owner = cache(engine={"image": "engine:1"})
    states = [{"running": {}} if each is None else {"terminated": {"message": each}} for each in messages]
    replicas = [
        replica(owner, index, status={"initContainerStatuses": [{"name": READER, "state": state}]})
        for index, state in enumerate(states)
    ]
    status = decide_status(snapshot(owner, replicas), owner, None)
    metadata = owner.metadata.model_copy(update={"generation": generation})
    return owner.model_copy(update={"status": status, "metadata": metadata})


def admit(owner, image_volumes=False, **container):
    pod = engine_body("a")
    pod["spec"]["containers"][0] |= {"image": "engine:1", **container}
    wire(pod, owner, image_volumes=image_volumes)
    return pod


def copied(pod):
    return [each.rpartition("/")[2] for each in pod["spec"]["initContainers"][0]["command"][2:-1]]


def outcome(pod):
    (path,) = (each["value"] for each in pod["spec"]["containers"][0]["env"] if each["name"] == "PYTHONPATH")
    return [each["name"] for each in pod["spec"].get("initContainers", ())], path


@pytest.mark.parametrize(
    ("path", "rest"), [("", ""), ("/a:/b c", ":/a:/b c"), ('/é"/$(HOME)', ':/é"/$$(HOME)')]
)
def test_what_a_daemon_pod_found_spares_engines_the_search(tmp_path, path, rest):
    (reader,) = (each for each in replica(cache()).body["spec"]["initContainers"] if each["name"] == READER)
    saved, message = tmp_path / "saved", tmp_path / "message"
    command = [sys.executable, *reader["command"][1:-2], saved, message]
    subprocess.run(command, env={"PYTHONPATH": path} if path else {}, check=True)
    assert saved.read_text() == path
    pod = admit(reporting(message.read_text(), None))
    assert outcome(pod) == ([COPIER], f"/weightcache/hook{rest}")
    assert reporting(message.read_text()).resolved.python_version == "{}.{}".format(*sys.version_info)
    assert copied(pod) == ["."]


@pytest.mark.parametrize(
    ("owner", "container"),
    [
        (reporting(None), {}),
        (reporting(""), {}),
        (reporting('/cut/short"'), {}),
        (reporting("7"), {}),
        (reporting('["/\\udcff", "3.12"]'), {}),
        (reporting('["/a", "3.12"]', '["/b", "3.12"]'), {}),
        (reporting('["/a", "3.12"]', generation=4), {}),
        (reporting('["/a", "3.12"]'), {"image": "engine:2"}),
        (reporting('["/a", "3.12"]'), {"imagePullPolicy": "Always"}),
        (reporting('["/a", "3.12"]'), {"envFrom": [{"configMapRef": {"name": "paths"}}]}),
    ],
)
def test_in_any_doubt_an_engine_pod_looks_for_itself(owner, container):
    assert outcome(admit(owner, **container)) == ([COPIER, READER], "/weightcache/hook")


def test_with_image_volumes_a_pod_needs_no_init_container_and_a_copy_is_left_alone():
    owner = reporting('["/a", "3.12"]')
    pod = admit(owner, image_volumes=True)
    assert outcome(pod) == ([], "/weightcache/opt/weightcache/packages/hook:/a")
    assert {"name": COPIER, "image": {"reference": "operator"}} in pod["spec"]["volumes"]
    again = copy.deepcopy(pod)
    wire(again, owner)
    assert again == pod


def test_nothing_writes_to_an_image_volume():
    pod = admit(reporting(None), image_volumes=True)["spec"]
    (reader,), (engine,) = pod["initContainers"], pod["containers"]
    (mount,) = reader["volumeMounts"]
    assert {"name": mount["name"], "emptyDir": {}} in pod["volumes"]
    assert {**mount, "readOnly": True} in engine["volumeMounts"]


def test_a_keeper_in_the_pod_gets_a_copy_with_the_hub_client():
    spec = admit(cache(placement="Sidecar"), image_volumes=True)["spec"]
    assert "/opt/weightcache/hub" in spec["initContainers"][0]["command"]
