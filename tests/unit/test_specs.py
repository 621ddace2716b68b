import copy

import pytest

from tests.support.snapshots import cache, engine_body
from weightcache_daemon.cli.components import settings_from
from weightcache_daemon.cli.main import build_parser
from weightcache_operator.specs.daemon import daemon_pod, spec_hash
from weightcache_operator.specs.engine import gpu_warnings, inject
from weightcache_operator.specs.wiring import Wiring


def parsed(**spec):
    (keeper,) = daemon_pod(cache(**spec), 0, "operator")["spec"]["containers"]
    return build_parser().parse_args([keeper["command"][-1], *keeper["args"]])


def keeper_arguments(**spec):
    (settings,) = settings_from(parsed(**spec))
    return settings


def test_the_keepers_own_parser_reads_the_spec_from_its_arguments():
    arguments = keeper_arguments(model="pvc://store/llama", gpus=1, transport="ipc")
    assert (arguments.model, arguments.name) == ("/mnt/weightcache-model/llama", "pvc://store/llama")
    assert (arguments.device, arguments.transport, arguments.engine) == ("cuda", "ipc", "auto")


@pytest.mark.parametrize(("given", "mode"), [("Required", "required"), ("Off", "off"), (False, "off")])
def test_it_reads_the_warm_up_too(given, mode):
    warmup = {"function": "app:warm", "maxTokens": 64, "timeoutSeconds": 5}
    arguments = parsed(autotune=given, warmup=warmup)
    assert (arguments.autotune, arguments.warmup) == (mode, "app:warm")
    assert (arguments.max_tokens, arguments.warmup_timeout) == (64, 5)


def test_the_kubelet_cannot_expand_spec_text():
    assert keeper_arguments(model="/models/$(HOME)").model == "/models/$$(HOME)"


def test_only_a_change_to_a_replica_changes_its_hash():
    assert spec_hash(cache().spec) == spec_hash(cache(replicas=5, transport="auto").spec)
    assert (
        spec_hash(cache(warmup={"maxTokens": 2048}, autotune="Auto").spec) == "a98f2549b4c5c616"
    )  # a new field restarts no daemon
    assert spec_hash(cache().spec) != spec_hash(cache(model="/other").spec)


@pytest.mark.parametrize(("transport", "shared"), [("vmm", False), ("auto", False), ("ipc", True)])
def test_host_namespaces_come_only_with_ipc(transport, shared):
    owner = cache(gpus=1, transport=transport)
    engine = engine_body("a")
    inject(engine, Wiring.of(owner.spec), "operator")
    for spec in (engine["spec"], daemon_pod(owner, 0, "operator")["spec"]):
        assert spec.get("hostIPC", False) == spec.get("hostPID", False) == shared


@pytest.mark.parametrize("wiring", Wiring)
def test_injection_reaches_every_container_and_is_idempotent(wiring):
    pod = engine_body("a")
    pod["spec"]["containers"].append({"name": "second", "env": [{"name": "PYTHONPATH", "value": "/app"}]})
    inject(pod, wiring, "operator")
    once = copy.deepcopy(pod)
    inject(pod, wiring, "operator")
    assert pod == once
    first, second = (
        {each["name"]: each.get("value") for each in c["env"]} for c in pod["spec"]["containers"]
    )
    assert first["WEIGHTCACHE_SOCKET_DIR"] == second["WEIGHTCACHE_SOCKET_DIR"]
    assert first["PYTHONPATH"] == "/weightcache/hook"
    assert second["PYTHONPATH"] == "/weightcache/hook:$(WEIGHTCACHE_OWN_PYTHONPATH)"
    assert second["WEIGHTCACHE_OWN_PYTHONPATH"] == "/app"


@pytest.mark.parametrize(("wiring", "kept"), [(Wiring.HOST_MEMORY, True), (Wiring.GPU, False)])
def test_an_engine_keeps_its_gpu_request_only_beside_a_cache_without_one(wiring, kept):
    pod = engine_body("a")
    limits = {"nvidia.com/gpu": "1"}
    pod["spec"]["containers"][0]["resources"] = {"limits": limits}
    assert bool(gpu_warnings(pod, wiring)) != kept
    inject(pod, wiring, "operator")
    assert bool(limits) == kept


@pytest.mark.parametrize(
    "resources", [{}, {kind: {"cpu": "2", "memory": "1Gi"} for kind in ("requests", "limits")}]
)
def test_the_init_container_adds_nothing_to_what_a_pod_reserves(resources):
    pod = engine_body("a")
    pod["spec"]["containers"][0]["resources"] = resources
    inject(pod, Wiring.GPU, "operator")
    assert pod["spec"]["initContainers"][0]["resources"] == resources
