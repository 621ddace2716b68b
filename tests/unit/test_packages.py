"""How our packages reach an engine pod, and its image's own PYTHONPATH with them."""

import copy
import subprocess
import sys

import pytest

from tests.support.processes import python
from tests.support.snapshots import cache, engine_body, replica, snapshot, wire
from tools.sandbox import ROOT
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


def read(folder, path, given="$(PYTHONPATH)"):
    """What a daemon pod's init container saves and reports. `given` is what the kubelet has filled in."""
    (reader,) = (each for each in replica(cache()).body["spec"]["initContainers"] if each["name"] == READER)
    words = [each.replace("$(PYTHONPATH)", given) for each in reader["command"][1:-2]]
    files = folder / "saved", folder / "message"
    subprocess.run([sys.executable, *words, *files], env={"PYTHONPATH": path} if path else {}, check=True)
    return [each.read_text() for each in files]


def copied(pod):
    return [each.rpartition("/")[2] for each in pod["spec"]["initContainers"][0]["command"][2:-1]]


def outcome(pod):
    (path,) = (each["value"] for each in pod["spec"]["containers"][0]["env"] if each["name"] == "PYTHONPATH")
    return [each["name"] for each in pod["spec"].get("initContainers", ())], path


@pytest.mark.parametrize(
    ("path", "rest"), [("", ""), ("/a:/b c", ":/a:/b c"), ('/é"/$(HOME)', ':/é"/$$(HOME)')]
)
def test_what_a_daemon_pod_found_spares_engines_the_search(tmp_path, path, rest):
    saved, message = read(tmp_path, path)
    assert saved == path
    pod = admit(reporting(message, None))
    assert outcome(pod) == ([COPIER], f"/weightcache/hook{rest}")
    assert reporting(message).resolved.python_version == "{}.{}".format(*sys.version_info)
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
    ],
)
def test_in_any_doubt_an_engine_pod_looks_for_itself(owner, container):
    assert outcome(admit(owner, **container)) == ([COPIER, READER], "/weightcache/hook")


@pytest.mark.parametrize(("given", "expected"), [(None, ["/image"]), ("/given", ["/given"]), ("", [])])
def test_an_env_from_needs_no_search_and_overrides_the_images_path_only_if_it_has_one(given, expected):
    pod = admit(reporting('["/image", "3.12"]'), envFrom=[{"secretRef": {"name": "token"}}])
    env = {each["name"]: each.get("value", "") for each in pod["spec"]["containers"][0]["env"]}
    path = env["PYTHONPATH"].replace("/weightcache/hook", str(ROOT / "deploy/image"))
    env["PYTHONPATH"] = path if given is None else path.replace("$(PYTHONPATH)", given)
    found = subprocess.check_output(python("import sys; print(*sys.path)"), env=env, text=True).split()
    assert outcome(pod)[0] == [COPIER]
    assert [each for each in found if each in ("/image", "/given")] == expected


def test_a_path_from_the_daemons_env_from_is_not_taken_for_the_images(tmp_path):
    saved, message = read(tmp_path, "/given", given="/given")
    assert saved == "/given"
    assert outcome(admit(reporting(message))) == ([COPIER, READER], "/weightcache/hook")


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
