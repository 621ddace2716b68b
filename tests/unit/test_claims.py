"""Pods that ask for their GPUs with a claim of their own."""

import asyncio
from dataclasses import replace
from types import SimpleNamespace

import pytest

from tests.support.api import Api
from tests.support.snapshots import INSTALLATION, cache, engine, node, of_kind, replica, snapshot, steps
from tests.support.targets import OneCache, admitted, following, written
from weightcache_operator.admission.admit import admit
from weightcache_operator.api.spec import Access
from weightcache_operator.api.status import Status
from weightcache_operator.controller.authority import Authority, new_key
from weightcache_operator.controller.gather import gather
from weightcache_operator.controller.passes import Pass
from weightcache_operator.decisions.actions import Bind, Create, Delete
from weightcache_operator.decisions.replicas import decide_replicas
from weightcache_operator.decisions.snapshot import CacheKey
from weightcache_operator.decisions.status import decide_status
from weightcache_operator.decisions.views import EnginePod
from weightcache_operator.kube import ApiError
from weightcache_operator.pods import gpus
from weightcache_operator.pods.parts import UnwirableError, containers_of

AUTO = following(gpuAccess="Auto")


def request(name="gpus", kind="gpu.nvidia.com", **more):
    return {
        "name": name,
        "exactly": {"deviceClassName": kind, "allocationMode": "ExactCount", "count": 1} | more,
    }


def either(*counts):
    choices = [{"name": f"x{at}", **request(count=count)["exactly"]} for at, count in enumerate(counts)]
    return {"name": "gpus", "firstAvailable": choices}


LARGE = request(count=2, selectors=[{"cel": {"expression": "is large"}}])
NIC = request("nic", "dra.net")


def claiming(owner=AUTO, edit=lambda body: None, **requests):
    """The pod once it is admitted. It has a claim for each keyword, from a template of the same name."""
    claims = [{"name": each, "resourceClaimTemplateName": each} for each in requests]
    resources = {"claims": [{"name": each} for each in requests]}
    body = written("b", 2, {"resourceClaims": claims}, resources=resources)
    edit(body)
    templates = [
        {"metadata": {"name": name}, "spec": {"spec": {"devices": {"requests": each}}}}
        for name, each in requests.items()
        if each
    ]
    api = Api(
        ResourceClaimTemplate=templates, DeviceClass=[{"metadata": {"name": "gpu.nvidia.com"}, "spec": {}}]
    )
    asyncio.run(admit(api, OneCache(owner), INSTALLATION, "team", body))
    return EnginePod(body)


def claims_in(pod):
    containers = containers_of(pod.body["spec"])
    assert not any(map(gpus.asks_for_gpus, containers))
    used = {each["name"]: found for each in containers if (found := gpus.claims_of(each))}
    assert {each["name"] for each in pod.body["spec"]["resourceClaims"]} == set().union(*used.values())
    return used


@pytest.mark.parametrize("requests", [[LARGE], [request("a"), request("b")], [either(2, 2)]])
def test_the_daemon_claims_what_the_pod_did_and_the_pod_shares_that(requests):
    pod = claiming(gpu=requests, nic=[NIC])
    assert (claims_in(pod), pod.asked.gpus) == ({"main": ["nic", "weightcache-gpus"]}, 2)
    claim, daemon = (each.body for each in of_kind(Create, snapshot(AUTO, [], [pod], access=Access.DRA)))
    assert claim["spec"] == {"devices": {"requests": requests}}
    assert gpus.claimed_by(daemon["spec"]) == claim["metadata"]["name"] == pod.gpu_claim


@pytest.mark.parametrize(("access", "left"), [("DRA", {"main": ["weightcache-gpus"]}), ("DevicePlugin", {})])
def test_beside_a_cache_with_no_target_the_pod_books_no_second_gpu(access, left):
    assert claims_in(claiming(cache(gpus=1, gpuAccess=access), gpu=[request()])) == left


def with_monitor(body):
    body["spec"]["containers"].append({"name": "monitor", "resources": {"claims": [{"name": "gpu"}]}})


def test_a_container_that_shared_the_pods_claim_shares_the_caches():
    assert set(claims_in(claiming(edit=with_monitor, gpu=[LARGE]))) == {"main", "monitor"}


def test_among_containers_that_show_no_server_the_first_that_is_named_is_the_engine():
    def own_program(body):
        with_monitor(body)
        body["spec"]["containers"][0] |= {"image": "mine", "command": ["serve"]}
        body["metadata"]["annotations"] = {"weightcache.io/containers": "main,monitor"}

    owner = following(gpuAccess="Auto", model="hf://org/llama", engine={"name": "transformers"})
    assert claiming(owner, own_program, gpu=[LARGE]).asked.image == "mine"


def test_a_pod_with_a_plain_request_need_not_wait_for_its_other_templates():
    def plain(body):
        body["spec"]["containers"][0]["resources"]["limits"] = {"nvidia.com/gpu": "1"}

    assert "nic" in claims_in(claiming(edit=plain, nic=None))["main"]


@pytest.mark.parametrize(("owner", "is_told"), [(AUTO, False), (following(), True), (cache(gpus=1), True)])
def test_its_author_is_told_where_a_claims_selectors_go_unused(owner, is_told):
    assert ("selectors" in claiming(owner, gpu=[LARGE]).annotation("weightcache.io/changes")) == is_told


def without_monitor_wired(body):
    with_monitor(body)
    body["metadata"]["annotations"] = {"weightcache.io/containers": "main"}


def with_one_request(body):
    body["spec"]["containers"][0]["resources"]["claims"][0]["request"] = "a"


@pytest.mark.parametrize(
    ("arguments", "why"),
    [
        (dict(gpu=[LARGE, NIC]), "fixed number of GPUs alone"),
        (dict(gpu=[request(allocationMode="All", count=None)]), "fixed number"),
        (dict(gpu=[either(2, 1)]), "fixed number"),
        (dict(gpu=[request(kind="mig.nvidia.com")]), "no other device"),
        (dict(gpu=[request()], more=[request()]), "one ResourceClaimTemplate"),
        (dict(gpu=[request("a"), request("b")], edit=with_one_request), "no other device or claim"),
        (dict(gpu=[LARGE], owner=following(gpuAccess="Auto", placement="Sidecar")), "under placement Pod"),
        (dict(gpu=None), "no ResourceClaimTemplate gpu"),
        (dict(gpu=[LARGE], edit=without_monitor_wired), "monitor shares the engine's claim"),
    ],
)
def test_a_claim_that_a_daemon_could_not_share_is_refused(arguments, why):
    with pytest.raises(UnwirableError, match=why):
        claiming(**arguments)


def test_a_rollout_from_the_device_plugin_to_a_claim_leaves_each_pod_its_route():
    old, new = admitted(written(), AUTO), claiming(gpu=[request()])
    seen = snapshot(AUTO, [replica(AUTO, 0, gpus=["GPU"], asked=old.asked)], [old, new])
    assert steps(seen) == [(Create, "llama-gpus-1"), (Create, "llama-daemon-1"), (Bind, "a", 0)]


def test_a_claim_for_other_gpus_is_not_used_again():
    small, large = claiming(gpu=[request(count=2)]), claiming(gpu=[LARGE])
    left = {"llama-gpus-0": gpus.claim(AUTO, "llama-gpus-0", "gpu.nvidia.com", small.asked)}
    seen = snapshot(AUTO, [], [small], access=Access.DRA, gpu_claims=left)
    assert steps(seen) == [(Create, "llama-daemon-0")]
    others = [(Delete, "llama-gpus-0"), (Create, "llama-gpus-1"), (Create, "llama-daemon-1")]
    assert steps(replace(seen, engines=(large,))) == others
    assert small.asked.weights != large.asked.weights
    assert gpus.template_name(AUTO, small.asked) != gpus.template_name(AUTO, large.asked)


@pytest.mark.parametrize("refused", ["llama-gpus-1", "llama-gpus-1-node-1"])
def test_no_daemon_is_made_while_a_quota_refuses_its_claim_so_an_idle_replica_gives_way(refused):
    small, large = claiming(gpu=[request()]), claiming(gpu=[LARGE])
    idle = replica(AUTO, 0, gpus=["GPU"], asked=small.asked, access=Access.DRA)
    target = {"spec": {"template": {"metadata": {"labels": {"weightcache.io/cache": "llama"}}}}}
    seen, made, written_back = snapshot(AUTO, [idle], [large], access=Access.DRA, target=target), [], []

    async def create(body):
        if body["metadata"].get("name") == refused:
            raise ApiError(403, "exceeded quota: devices")
        made.append(body["kind"])

    async def write(method, where, body, **_):
        written_back.append(body)

    kube = SimpleNamespace(create=create, request=write, get=Api().get)
    this = Pass(kube, Authority(new_key()), SimpleNamespace(leads=True), seen)
    followers = Create(gpus.claim(AUTO, "llama-gpus-1-node-1", "gpu.nvidia.com"))  # as a group has too
    with pytest.raises(ApiError, match="exceeded quota"):
        asyncio.run(this.carry_out([followers, *decide_replicas(seen, INSTALLATION)]))
    assert "Pod" not in made
    status = Status.model_validate(written_back[-1]["status"])
    assert (Delete, "llama-daemon-0") in steps(
        replace(seen, cache=AUTO.model_copy(update={"status": status}))
    )


POOLS = ("plugin", "dra")


def gathered(pods, owner=AUTO, nodes=("plugin",), of_plugin=None, **objects):
    """Each node is a pool of its own, whose name says how it offers GPUs."""

    async def follow(*_, **__):
        return {}

    workers = [node(name, labels={"pool": name}) for name in nodes]
    for part, fields in (of_plugin or {}).items():
        workers[0][part] |= fields
    objects.setdefault("DeviceClass", [{"metadata": {"name": "gpu.nvidia.com"}, "spec": {}}])
    for each in workers:
        each["status"]["capacity"] = {"nvidia.com/gpu": "0" if each["metadata"]["name"] == "dra" else "8"}
    api = Api(
        WeightCache=[owner.model_dump(by_alias=True, exclude_defaults=True)],
        Pod=[each.body for each in pods],
        Node=workers,
        ResourceSlice=[{"spec": {"driver": "gpu.nvidia.com", "nodeName": "dra"}}],
        **objects,
    )
    return asyncio.run(gather(api, SimpleNamespace(follow=follow), INSTALLATION, CacheKey("team", "llama")))


def test_after_an_undo_plain_pods_have_their_own_route_again():
    plain, claimer = admitted(written(), AUTO), claiming(gpu=[LARGE])
    daemon = replica(AUTO, 1, gpus=["GPU"], asked=claimer.asked, access=Access.DRA)
    assert gathered([claimer]).access is gathered([daemon, claimer]).access is Access.DRA
    assert (
        gathered([daemon, claimer, plain]).access is gathered([daemon, plain]).access is Access.DEVICE_PLUGIN
    )


def test_a_claim_goes_though_its_daemon_pod_was_refused_and_the_rollout_undone():
    plain, left = admitted(written(), AUTO, 0), gpus.claim(AUTO, "llama-gpus-1", "gpu.nvidia.com")
    daemon = replica(AUTO, 0, gpus=["GPU"], asked=plain.asked)
    rolling = snapshot(AUTO, [daemon], [plain, claiming(gpu=[request()])])
    refused = AUTO.model_copy(update={"status": decide_status(rolling, AUTO, "exceeded quota")})
    assert (Delete, "llama-gpus-1") in steps(gathered([daemon, plain], refused, ResourceClaim=[left]))


@pytest.mark.parametrize(
    ("selector", "expected"),
    [({}, "DevicePlugin"), ({"pool": "plugin"}, "DevicePlugin"), ({"pool": "dra"}, "DRA")],
)
def test_among_mixed_pools_the_route_is_that_of_the_nodes_that_the_pod_may_take(selector, expected):
    pod = admitted(written(spec={"nodeSelector": selector}), AUTO)
    assert gathered([pod], nodes=POOLS).access == expected
    assert gathered([], cache(gpus=1, podTemplate={"nodeSelector": selector}), POOLS).access == expected


TAINTED = {"spec": {"taints": [{"key": "team", "effect": "NoSchedule"}]}}
FOR_REQUESTS = {"metadata": {"name": "gpu.nvidia.com"}, "spec": {"extendedResourceName": "nvidia.com/gpu"}}


@pytest.mark.parametrize(
    "cluster",
    [
        {"of_plugin": TAINTED},
        {"of_plugin": {"spec": {"unschedulable": True}}},
        {"of_plugin": {"status": {"nodeInfo": {"osImage": "Bottlerocket OS"}}}, "nodes": (*POOLS, "third")},
        {"DeviceClass": [FOR_REQUESTS]},
    ],
)
def test_dra_is_taken_where_the_other_pools_plugin_may_not_work(cluster):
    assert gathered([], cache(gpus=1), **{"nodes": POOLS} | cluster).access is Access.DRA


def test_a_taint_counts_only_if_the_pod_minds_it_and_has_somewhere_else_to_go():
    tolerant = cache(gpus=1, podTemplate={"tolerations": [{"key": "team", "operator": "Exists"}]})
    assert gathered([], tolerant, POOLS, TAINTED).access is Access.DEVICE_PLUGIN
    assert gathered([], cache(gpus=1), POOLS[:1], TAINTED).access is Access.DEVICE_PLUGIN


def test_a_written_cache_takes_the_route_of_its_waiting_engines_pool():
    owner = cache(gpus=1)
    assert gathered([engine("a", of=owner, nodeSelector={"pool": "dra"})], owner, POOLS).access is Access.DRA


def test_a_cache_for_the_dra_pool_is_not_sent_to_another_pools_plugin():
    owner = cache(gpus=1, podTemplate={"nodeSelector": {"pool": "dra"}})
    scaled = {"metadata": {"labels": {"karpenter.sh/nodepool": "plugin"}}}
    assert gathered([], owner, POOLS, scaled).access is Access.DRA
    quota = {"spec": {"hard": {"requests.nvidia.com/gpu": "2"}}}
    assert "add that limit" in gathered([], owner, POOLS, ResourceQuota=[quota]).route_obstacle


@pytest.mark.parametrize("is_placed", [True, False])
def test_a_workload_that_moves_to_another_pool_takes_its_route_and_keeps_it(is_placed):
    old, new = (admitted(written(spec={"nodeSelector": {"pool": at}}), AUTO) for at in ("dra", "plugin"))
    daemon = replica(AUTO, 0, gpus=["GPU"], asked=old.asked, access=Access.DRA)
    daemon.body["spec"]["nodeName"] = "dra" if is_placed else None
    assert gathered([daemon, old], nodes=POOLS).access is Access.DRA
    moving = gathered([daemon, new], nodes=POOLS)
    assert moving.access is Access.DEVICE_PLUGIN
    # The pod is made again, and its successor's admission goes by the status.
    told = AUTO.model_copy(update={"status": decide_status(moving, AUTO, None)})
    assert gathered([daemon], told, POOLS).access is Access.DEVICE_PLUGIN


def test_a_malformed_affinity_is_left_for_the_api_server_to_explain():
    affinity = {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [{}]}}
    seen = gathered([], cache(gpus=1, podTemplate={"affinity": affinity}))
    assert steps(seen) == [(Create, "llama-daemon-0")]
