"""The NetworkPolicy of an engine pod that spans nodes."""

from pathlib import Path

import pytest
import yaml

from tests.support.policies import is_open
from tests.support.snapshots import engine_body, snapshot, wire
from tests.unit.test_server_replicas import LWS, vllm
from weightcache_operator.decisions.actions import Create, Delete, Wake
from weightcache_operator.decisions.policies import decide_policies
from weightcache_operator.decisions.views import EnginePod
from weightcache_operator.pods.selectors import selects

SECRETS = [{"secretRef": {"name": "settings"}}]


def member(script="vllm serve org/llama", rank=0, group="g", size=2, spec=None, sidecars=(), **container):
    body = engine_body(f"{group}-{rank}") | {"apiVersion": "v1", "kind": "Pod"}
    body["metadata"]["labels"] |= {
        f"{LWS}/name": "set",
        f"{LWS}/group-key": group,
        f"{LWS}/worker-index": str(rank),
    }
    body["metadata"]["annotations"] = {f"{LWS}/size": str(size)}
    body["spec"]["containers"][0] |= {"command": ["sh", "-c", script], **container}
    body["spec"] |= spec or {}
    body["spec"]["containers"] += sidecars
    wire(body, vllm("sglang" if "sglang" in script else "vllm", nodes=2))
    return EnginePod(body)


def decided(*engines, policies=()):
    actions = decide_policies(snapshot(vllm(nodes=2), [], engines, policies=[*policies]))
    return [each for each in actions if not isinstance(each, Wake)]


def policy_of(*words, **fields):
    (made,) = decided(member(*words, **fields))
    return made.body


def closed_by(policy):
    return {port for port in range(1, 65536) if not is_open(policy, port)}


@pytest.mark.parametrize(
    ("script", "meeting"),
    [
        ("vllm serve org/llama --master-addr $LEADER", {29501, 29550}),
        ("vllm serve org/llama --master_port=7000 -dpp 7001", {7000, 7001}),
        ("role=--headless; vllm serve org/llama --master-port 7000 $role", {7000, 29550}),
        ("sglang serve org/llama --dist-init-addr $(hostname -i):20000", set(range(20000, 20014))),
        ("vllm serve org/llama --master-port 0 -dpp 99999", set()),
        ("sglang serve org/llama --dist-init-addr $LEADER:20000", set(range(20000, 20014))),
        ("sglang serve org/llama --nccl-init-addr [::1]:65530", set(range(65530, 65536))),
    ],
)
def test_just_the_ranks_ports_close(script, meeting):
    policy = policy_of(script)
    assert closed_by(policy) == meeting | set(range(32768, 61000))
    assert is_open(policy, 40000, "UDP")
    assert all(
        0 < at["port"] <= at.get("endPort", 65535) < 65536
        for at in policy["spec"]["ingress"][1]["ports"][:-1]
    )


def test_ports_that_the_pod_names_stay_open_unless_the_ranks_meet_there():
    proxy = {"name": "proxy", "image": "proxy", "env": [{"name": "LISTEN", "value": ":50051"}]}
    proxy["ports"] = [{"containerPort": 9090}, {"containerPort": 9091, "protocol": "SCTP"}]
    script = "vllm serve org/llama --port 40000 --master-port 45000"
    policy = policy_of(script, sidecars=[proxy], ports=[{"containerPort": 45000}])
    assert closed_by(policy) == {29550, *range(32768, 61000)} - {40000, 50051}
    for each in policy["spec"]["ingress"][1]["ports"]:  # as some plugins do
        each.pop("endPort", None)
    assert all(is_open(policy, *each) for each in [(40000,), (9090,), (9091, "SCTP")])


@pytest.mark.parametrize(
    ("script", "container"),
    [
        ("vllm serve org/llama --kv_transfer_config {}", {}),
        ("vllm serve org/llama $MORE", {"env": [{"name": "MORE", "value": "--kv-transfer-config {}"}]}),
        ("vllm serve org/llama $MORE", {"env": [{"name": "MORE", "valueFrom": {"configMapKeyRef": {}}}]}),
        ("vllm serve org/llama $MORE", {"envFrom": SECRETS}),
        ("vllm serve org/llama --port $PORT", {}),
        ("vllm serve org/llama --config vllm.yaml", {}),
        ("./start.sh", {}),
        ("source /cfg/env.sh; vllm serve org/llama $EXTRA", {}),
        ('source /cfg/env.sh; eval "vllm serve org/llama $EXTRA"', {}),
        ('source /cfg/env.sh; vllm serve org/llama --seed=1 "${EXTRA[@]}"', {}),
        ("vllm serve org/llama $(cat /cfg/flags)", {}),
        ("vllm serve org/llama `cat /cfg/flags`", {}),
        ("KV=$(cat /cfg/kv); vllm serve org/llama $KV", {}),
        ("KV=$(cat /cfg/kv); [ -e /off ] && KV=; vllm serve org/llama $KV", {}),
        ("KV+=$(cat /cfg/kv); vllm serve org/llama $KV", {"env": [{"name": "KV", "value": "-O3"}]}),
    ],
)
def test_only_the_meeting_points_close_if_other_workloads_may_need_any_port(script, container):
    assert closed_by(policy_of(script, **container)) == {29501, 29550}


@pytest.mark.parametrize(
    "more", ["$MORE", "${MORE:-}", "$(MORE)", '"$@"', "--seed=$SEED", "--seed $(date +%s)"]
)
def test_a_flags_value_or_a_variable_that_the_pod_shows_opens_nothing(more):
    env = [{"name": "MORE", "value": "--seed 1"}]
    assert not is_open(policy_of(f"vllm serve org/llama {more}", env=env), 40000)


def test_the_example_closes_the_range():
    *_, group, _ = yaml.safe_load_all(
        (Path(__file__).parents[2] / "deploy/examples/vllm-two-nodes.yaml").read_text()
    )
    (container,) = group["spec"]["leaderWorkerTemplate"]["workerTemplate"]["spec"]["containers"]
    assert not is_open(policy_of(container["args"][0].replace("/models/large", "org/llama")), 40000)


def test_sglangs_transfers_stay_open_and_a_token_opens_nothing():
    assert is_open(policy_of("sglang serve org/llama --disaggregation-mode prefill"), 40000)
    assert not is_open(policy_of(envFrom=SECRETS), 40000)


def test_each_pod_has_its_own_which_admits_its_set_and_is_made_once():
    pods = member(), member(rank=1), member(group="h")
    policies = [each.body for each in decided(*pods)]
    for pod, policy in zip(pods, policies, strict=True):
        labels = (each.body["metadata"]["labels"] for each in pods)
        assert [selects(policy["spec"]["podSelector"], each) for each in labels] == [at is pod for at in pods]
        assert policy["spec"]["ingress"][0] == {
            "from": [{"podSelector": {"matchLabels": {f"{LWS}/name": "set"}}}]
        }
    assert decided(*pods, policies=policies) == []


def test_no_other_pod_has_one():
    assert decided(member(size=1), member(spec={"hostNetwork": True})) == []
    assert list(decide_policies(snapshot(vllm(nodes=2), [], [member()]))) == []


@pytest.mark.parametrize(
    ("labels", "direction", "gives_way"),
    [
        ({}, "Ingress", True),
        ({f"{LWS}/name": "set"}, "Ingress", True),
        ({"a": "b"}, "Ingress", False),
        ({}, "Egress", False),
    ],
)
def test_ours_gives_way_to_a_policy_of_the_users_that_isolates_the_pod(labels, direction, gives_way):
    spec = {"podSelector": {"matchLabels": labels}, "policyTypes": [direction]}
    users, ours = {"metadata": {"name": "own"}, "spec": spec}, policy_of()
    assert decided(member(), policies=[users]) == [Create(ours)] * (not gives_way)
    after = decided(member(), policies=[users, ours])
    assert [(type(each), each.body) for each in after] == [(Delete, ours)] * gives_way
