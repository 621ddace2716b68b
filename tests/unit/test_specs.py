import copy

import pytest

from tests.support.snapshots import cache, daemon_spec, engine_body, parsed, settings_of, variables, wire
from weightcache.errors import ModelNotFoundError, SettingsError
from weightcache_daemon.builder.sources.locate import locate
from weightcache_operator.api.spec import Access
from weightcache_operator.pods import gpus
from weightcache_operator.pods.parts import UnwirableError, mount_of
from weightcache_operator.pods.wiring import spec_hash


def admit(pod, access=None, **spec):
    shared = "claim" if access is Access.DRA and "placement" not in spec else None
    return wire(pod, cache(**spec), access, claim=shared)


def keeper_of(**spec):
    (keeper,) = daemon_spec(cache(**spec))["containers"]
    return keeper


def keeper_arguments(**spec):
    (settings,) = settings_of(keeper_of(**spec))
    return settings


def test_the_keepers_own_parser_reads_the_spec_from_its_arguments():
    arguments = keeper_arguments(model="pvc://store/llama", gpus=1, transport="ipc")
    assert (arguments.model, arguments.name) == ("/mnt/weightcache-model/llama", "pvc://store/llama")
    assert (arguments.device, arguments.transport, arguments.engine) == ("cuda", "ipc", "auto")


@pytest.mark.parametrize(("given", "mode"), [("Required", "required"), ("Off", "off"), (False, "off")])
def test_it_reads_the_warm_up_too(given, mode):
    warmup = {"function": "app:warm", "maxTokens": 64, "timeoutSeconds": 5}
    arguments = parsed(keeper_of(autotune=given, warmup=warmup))
    assert (arguments.autotune, arguments.warmup) == (mode, "app:warm")
    assert (arguments.max_tokens, arguments.warmup_timeout) == (64, 5)


@pytest.mark.parametrize("path", ["..", "../../etc", "/../../etc", "a/../../weightcache-model-1/b"])
def test_a_stored_path_that_leaves_its_claim_is_refused(path):
    with pytest.raises(SettingsError, match="leaves its claim"):
        locate(keeper_arguments(model=f"pvc://store/{path}"), False, None, print)


@pytest.mark.parametrize("path", ["", "a/../b", "..a/b..", "/a"])
def test_a_stored_path_within_its_claim_is_looked_for(path):
    with pytest.raises(ModelNotFoundError, match="/mnt/weightcache-model/"):
        locate(keeper_arguments(model=f"pvc://store/{path}"), False, None, print)


def source_of(path, pod):
    """The volume that the keeper has at this path."""
    name = mount_of(pod["containers"][0], path)["name"]
    return next(each for each in pod["volumes"] if each["name"] == name)


@pytest.mark.parametrize(("claim", "kind"), [(None, "emptyDir"), ("kept", "persistentVolumeClaim")])
def test_a_keeper_gets_the_keys_to_its_stores_and_a_volume_to_download_to(claim, kind):
    draft = {"name": "draft", "model": "gs://a/c"}
    pod = daemon_spec(
        cache(model="s3://a/b", components=[draft], hub={"storeSecret": "keys", "downloadClaim": claim})
    )
    (keeper,) = pod["containers"]
    given = variables(keeper)
    assert keeper["envFrom"] == [{"secretRef": {"name": "keys"}}]
    assert source_of(given["GOOGLE_APPLICATION_CREDENTIALS"], pod)["secret"]["secretName"] == "keys"
    assert kind in source_of(given["WEIGHTCACHE_DOWNLOAD_DIR"], pod)


def test_the_kubelet_cannot_expand_spec_text():
    assert keeper_arguments(model="/models/$(HOME)").model == "/models/$$(HOME)"


def test_only_a_change_to_a_replica_changes_its_hash():
    assert spec_hash(cache().spec) == spec_hash(cache(replicas=5, enginesPerReplica=2, transport="auto").spec)
    assert (
        spec_hash(cache(warmup={"maxTokens": 2048}, autotune="Auto").spec) == "a98f2549b4c5c616"
    )  # a new field restarts no daemon
    assert spec_hash(cache().spec) != spec_hash(cache(model="/other").spec)


@pytest.mark.parametrize(("transport", "shared"), [("vmm", False), ("auto", False), ("ipc", True)])
def test_host_namespaces_come_only_with_ipc(transport, shared):
    engine = engine_body("a")
    admit(engine, gpus=1, transport=transport)
    for spec in (engine["spec"], daemon_spec(cache(gpus=1, transport=transport))):
        assert spec.get("hostIPC", False) == spec.get("hostPID", False) == shared


ROUTES = [
    (Access.DEVICE_PLUGIN, {"gpus": 1}),
    (Access.DRA, {"gpus": 1}),
    *((access, {"gpus": 1, "placement": "Sidecar"}) for access in Access),
]


@pytest.mark.parametrize(("access", "spec"), [*ROUTES, (None, {}), (None, {"placement": "Sidecar"})])
def test_injection_reaches_every_container_and_is_idempotent(access, spec):
    pod = engine_body("a")
    pod["spec"]["containers"][0] |= {"command": ["serve"], "resources": {"limits": {"nvidia.com/gpu": "1"}}}
    pod["spec"]["containers"].append({"name": "second", "env": [{"name": "PYTHONPATH", "value": "/app"}]})
    admit(pod, access, **spec)
    once = copy.deepcopy(pod)
    admit(pod, access, **spec)
    assert pod == once
    first, second = map(variables, pod["spec"]["containers"])
    assert first["WEIGHTCACHE_SOCKET_DIR"] == second["WEIGHTCACHE_SOCKET_DIR"]
    assert first["PYTHONPATH"] == "/weightcache/hook"
    assert second["PYTHONPATH"] == "/weightcache/hook:$(WEIGHTCACHE_OWN_PYTHONPATH)"
    assert second["WEIGHTCACHE_OWN_PYTHONPATH"] == "/app"


ASKING = {"resources": {"limits": {"nvidia.com/gpu": "1"}}}


@pytest.mark.parametrize(("access", "spec"), [at for at in ROUTES if at[0] is not Access.SAME_CONTAINER])
@pytest.mark.parametrize(
    ("first", "second", "named", "given"),
    [
        ({}, {}, "", ["main"]),
        ({"image": "engine"}, ASKING, "", ["second"]),
        ({}, {"command": ["vllm", "serve", "org/llama"]}, "", ["second"]),
        ({}, {"image": "engine:2"}, "", ["second"]),
        (ASKING, ASKING, "", ["main", "second"]),
        ({}, {}, "second", ["second"]),
        (ASKING, {}, "main,second", ["main", "second"]),
    ],
)
def test_only_the_engines_container_gets_the_gpus(access, spec, first, second, named, given):
    pod = engine_body("a")
    pod["metadata"]["annotations"] = {"weightcache.io/containers": named}
    containers = pod["spec"]["containers"]
    containers[0] |= copy.deepcopy(first)
    containers.append({"name": "second", "image": "proxy", **copy.deepcopy(second)})
    admit(pod, access, **spec)
    assert given == [
        each["name"]
        for each in containers
        if each.get("resources", {}).get("claims")
        or any(variable["name"] == gpus.VISIBLE_GPUS for variable in each.get("env", ()))
    ]


@pytest.mark.parametrize(("count", "kept"), [(0, True), (1, False)])
def test_an_engine_keeps_its_gpu_request_only_beside_a_cache_without_one(count, kept):
    pod = engine_body("a")
    limits = {"nvidia.com/gpu": "1"}
    pod["spec"]["containers"][0]["resources"] = {"limits": limits}
    assert bool(admit(pod, gpus=count)) != kept
    assert bool(limits) == kept


@pytest.mark.parametrize(
    "resources", [{}, {kind: {"cpu": "2", "memory": "1Gi"} for kind in ("requests", "limits")}]
)
def test_the_init_container_adds_nothing_to_what_a_pod_reserves(resources):
    pod = engine_body("a")
    pod["spec"]["containers"][0]["resources"] = resources
    admit(pod, gpus=1)
    assert pod["spec"]["initContainers"][0]["resources"] == resources


@pytest.mark.parametrize(("access", "spec"), ROUTES)
def test_no_route_books_a_second_gpu(access, spec):
    pod = engine_body("a")
    asking = {
        "command": ["serve"],
        "resources": {kind: {"nvidia.com/gpu": "1"} for kind in ("requests", "limits")},
    }
    pod["spec"]["containers"][0] |= copy.deepcopy(asking)
    pod["spec"]["initContainers"] = [{"name": "check", **asking}]
    admit(pod, access, **spec)
    askers = [
        each["name"]
        for each in (*pod["spec"]["initContainers"], *pod["spec"]["containers"])
        if gpus.asks_for_gpus(each)
    ]
    holders = {
        Access.DEVICE_PLUGIN: ["check", "weightcache-keeper"],
        Access.SAME_CONTAINER: ["check", "main"],
    }
    assert askers == (holders.get(access, []) if "placement" in spec else [])


def test_each_component_gets_its_own_claim_and_arguments():
    draft = {"name": "draft", "model": "pvc://small/a=b", "args": ["--dtype=float16", "--trust-remote-code"]}
    engine = {"image": "engine", "args": ["--writable=draft=x"]}
    main, second = settings_of(keeper_of(model="pvc://big/llama", gpus=4, engine=engine, components=[draft]))
    assert (main.ranks, main.dtype, main.writable, main.trust_remote_code) == (4, "auto", ("draft=x",), True)
    assert (second.ranks, second.dtype, second.name) == (1, "float16", "pvc://small/a=b")
    assert second.model == "/mnt/weightcache-model-1/a=b"


def test_a_sidecar_shares_the_volume_of_a_claim_that_its_pod_already_has():
    pod = engine_body("a")
    pod["spec"]["volumes"] = [{"name": "own", "persistentVolumeClaim": {"claimName": "store"}}]
    admit(pod, placement="Sidecar", model="pvc://store/llama")
    assert [each["name"] for each in pod["spec"]["volumes"] if "persistentVolumeClaim" in each] == ["own"]
    assert pod["spec"]["initContainers"][-1]["volumeMounts"][0]["name"] == "own"


def test_naming_a_container_that_is_not_there_is_refused():
    pod = engine_body("a")
    pod["metadata"]["annotations"] = {"weightcache.io/containers": "main, typo"}
    with pytest.raises(UnwirableError, match=r"names typo.*: name some of main$"):
        admit(pod)


def test_the_keeper_joins_the_container_that_asks_for_the_gpu_and_never_guesses():
    pod, spec = engine_body("a"), {"gpus": 1, "placement": "Sidecar"}
    pod["spec"]["containers"] = [{"name": name, "command": [name]} for name in ("proxy", "engine")]
    with pytest.raises(UnwirableError, match="name that one"):
        admit(copy.deepcopy(pod), Access.SAME_CONTAINER, **spec)
    proxy, engine = pod["spec"]["containers"]
    gpus.reserve(engine, 1)
    admit(pod, Access.SAME_CONTAINER, **spec)
    assert (proxy["command"], gpus.asks_for_gpus(proxy)) == (["proxy"], False)
    assert "supervise" in engine["command"]


def test_a_sidecar_never_takes_the_pods_volume_for_the_templates():
    pod = engine_body("a")
    pod["spec"]["volumes"] = [{"name": "models", "persistentVolumeClaim": {"claimName": "v1"}}]
    template = {"volumes": [{"name": "models", "persistentVolumeClaim": {"claimName": "v2"}}]}
    with pytest.raises(UnwirableError, match="both have a volume models"):
        admit(pod, placement="Sidecar", podTemplate=template)


def test_whatever_the_schema_lets_in_reaches_the_api_server_to_be_judged():
    volume = {"name": "odd", "persistentVolumeClaim": "extra"}
    assert volume in daemon_spec(cache(model="pvc://store/a", podTemplate={"volumes": [volume]}))["volumes"]
    assert len(keeper_arguments(gpus=2, engine={"image": "a", "args": ["--writable=a"] * 32}).writable) == 32


def test_a_pods_own_socket_folder_is_replaced_with_a_warning():
    pod = engine_body("a")
    (container,) = pod["spec"]["containers"]
    container["env"] = [{"name": "WEIGHTCACHE_SOCKET_DIR", "value": "/own"}]
    assert admit(pod) == ["replaced WEIGHTCACHE_SOCKET_DIR in container main"]
    assert "/own" not in [variable.get("value") for variable in container["env"]]


@pytest.mark.parametrize("name", ["weightcache-packages", "weightcache-sockets"])
def test_a_pods_own_volume_with_one_of_our_names_is_refused_and_not_taken_for_a_copys(name):
    pod = engine_body("a")
    pod["spec"]["volumes"] = [{"name": name, "emptyDir": {}}]
    with pytest.raises(UnwirableError, match=f"the volume {name} .*: rename it"):
        admit(pod)


def test_a_volume_that_only_starts_like_ours_is_kept():
    pod, own = engine_body("a"), {"name": "weightcache-data", "emptyDir": {}}
    pod["spec"]["volumes"] = [own]
    admit(pod)
    assert [each["name"] for each in pod["spec"]["volumes"]] == [
        "weightcache-data",
        "weightcache-sockets",
        "weightcache-packages",
    ]
