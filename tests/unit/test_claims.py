"""Pods that ask for their GPUs with a claim of their own."""

import asyncio
from dataclasses import replace

import pytest

from tests.support.api import Api
from tests.support.snapshots import INSTALLATION, cache, of_kind, replica, snapshot, steps
from tests.support.targets import OneCache, admitted, following, written
from weightcache_operator.admission.admit import admit
from weightcache_operator.api.spec import Access
from weightcache_operator.decisions.actions import Bind, Create, Delete
from weightcache_operator.decisions.views import EnginePod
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
    api = Api(ResourceClaimTemplate=templates, DeviceClass=[{"metadata": {"name": "gpu.nvidia.com"}}])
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
