"""The operator's part in tiers and parking: flags, status and the keeper's memory."""

import argparse
import asyncio
from types import SimpleNamespace

import pytest

from tests.support.snapshots import INSTALLATION, cache, conditions, engine, replica, snapshot
from weightcache_daemon.cli import components, serve
from weightcache_operator.api.asked import Asked
from weightcache_operator.api.spec import Access
from weightcache_operator.api.status import Status
from weightcache_operator.controller.authority import Authority, new_key
from weightcache_operator.controller.passes import Pass
from weightcache_operator.decisions.actions import Create, Resize
from weightcache_operator.decisions.events import decide_events
from weightcache_operator.decisions.replicas import decide_replicas
from weightcache_operator.decisions.status import decide_status
from weightcache_operator.decisions.views import Replica
from weightcache_operator.kube import ApiError
from weightcache_operator.pods.serve import serve_arguments
from weightcache_operator.pods.wiring import spec_hash

GIB = 1 << 30
# For a GiB of weights: where the user has sized the builder, and where we have.
NEED, DEFAULT_NEED = "1280Mi", "2304Mi"


def hosted(resources=None, **spec):
    return cache(gpus=1, tier="Host", podTemplate={"resources": resources}, **spec)


def reporting(owner, index=0, host_bytes=GIB, **more):
    pod = replica(owner, index, **more)
    pod.keeper.host_bytes = host_bytes
    return pod


def requests(pod):
    return pod["spec"]["containers"][0]["resources"]["requests"]


def actions(owner, *replicas):
    return list(decide_replicas(snapshot(owner, replicas), INSTALLATION))


def status(owner, *replicas):
    return decide_status(snapshot(owner, replicas), owner, None)


def verdict(owner, *replicas):
    return conditions(snapshot(owner, replicas))["MemoryReserved"]


def test_the_keeper_reads_the_flags_as_the_spec_means_them():
    others = [{"name": "vae", "model": "/vae", "tier": "Auto"}, {"name": "unet", "model": "/unet"}]
    residency = dict(workload=9, probeSize=3, promotion=False, gpuMemory="1.5Gi", parking=True, idleSeconds=7)
    parser = argparse.ArgumentParser()
    serve.add_arguments(parser)
    read = parser.parse_args(serve_arguments(hosted(components=others, residency=residency).spec))
    assert [each.tier for each in components.settings_from(read)] == ["Host", "Auto", "GPU"]
    assert (read.workload, read.probe_size, read.no_promotion) == (9, 3, True)
    assert (read.gpu_memory, read.parking, read.park_after) == (1.5 * GIB, True, 7)


def test_the_defaults_that_the_api_server_fills_in_restart_no_daemon():
    draft = {"name": "draft", "model": "/draft"}
    filled = dict(tier="GPU", residency={"promotion": True, "parking": False})
    spec = cache(gpus=1, components=[draft | {"tier": "GPU"}], **filled).spec
    assert spec_hash(spec) == "ef9f41743957bcdd"
    assert not [each for each in serve_arguments(spec) if "tier" in each or "park" in each]


def test_a_cache_with_no_tier_and_no_parking_is_not_sized():
    plain = cache(replicas=2)
    (made,) = (each for each in actions(plain, reporting(plain)) if isinstance(each, Create | Resize))
    assert requests(made.body)["memory"] == "1280Mi"
    assert "MemoryReserved" not in conditions(snapshot(plain, [reporting(plain)]))


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        (dict(gpus=2), "2304Mi"),
        (dict(gpus=1, components=[{"name": "vae", "model": "/vae"}]), "2304Mi"),
        (dict(gpus=1, engine={"name": "vllm", "image": "a"}), "3328Mi"),
        (dict(gpus=4, engine={"name": "sglang", "image": "a"}), "12544Mi"),
        (dict(gpus=4, podTemplate={"resources": {"requests": {"memory": "100Mi"}}}), "100Mi"),
        (dict(gpus=4, podTemplate={"resources": {"limits": {"memory": "1Gi"}}}), None),
    ],
)
def test_a_daemon_pod_requests_memory_for_each_builder_unless_its_user_has_given_a_figure(spec, expected):
    assert requests(replica(cache(**spec)).body).get("memory") == expected


@pytest.mark.parametrize(("limit", "expected"), [("2Gi", "2Gi"), ("64Gi", "6400Mi")])
def test_a_targets_daemon_is_sized_by_its_pod_and_within_that_ones_limits(limit, expected):
    limits = {"resources": {"limits": {"memory": limit, "cpu": "50m"}}}
    asked = Asked(model="/model", image="a", engine="vllm", gpus=2, container=limits)
    owner = cache(targetRef={"kind": "Deployment", "name": "web"})
    assert requests(replica(owner, asked=asked).body) == {"memory": expected, "cpu": "50m"}


def test_a_daemon_pod_with_the_earlier_default_stays_as_it_is():
    owner = cache(gpus=1)
    earlier = replica(owner)
    requests(earlier.body)["memory"] = "256Mi"
    assert actions(owner, earlier) == []


@pytest.mark.parametrize(
    ("resources", "raised", "reason"),
    [
        (None, True, "Resizing"),
        ({"requests": {"memory": "1G"}}, True, "Resizing"),
        ({"requests": {"memory": "1Gi"}, "limits": {"memory": "1.25Gi"}}, True, "Resizing"),
        ({"requests": {"memory": NEED}}, False, "Reserved"),
        ({"requests": {"memory": 8 * GIB}}, False, "Reserved"),
        ({"limits": {"memory": "2e9"}}, False, "Reserved"),
        ({"limits": {"memory": "1279Mi"}}, False, "LimitTooSmall"),
        ({"requests": {"memory": "1Mi"}, "limits": {"memory": "1Gi"}}, False, "LimitTooSmall"),
    ],
)
def test_a_request_is_only_raised_and_only_within_the_users_limit(resources, raised, reason):
    owner = hosted(resources, replicas=2)
    first = reporting(owner)
    decided = actions(owner, first)
    need = NEED if resources else DEFAULT_NEED
    assert [each for each in decided if isinstance(each, Resize)] == [Resize(first, "keeper", need)] * raised
    (second,) = (each.body for each in decided if isinstance(each, Create))
    assert requests(second) == requests(first.body) | ({"memory": need} if raised else {})
    assert verdict(owner, first).reason == reason
    assert need in verdict(owner, first).message


def test_the_size_outlasts_the_pods_and_a_change_of_scale_but_not_another_spec():
    known = status(hosted(), reporting(hosted(), host_bytes=GIB + 1))
    for later, request in ((hosted(enginesPerReplica=2), "2305Mi"), (hosted(model="/other"), "1280Mi")):
        (made,) = (at for at in actions(later.model_copy(update={"status": known})) if isinstance(at, Create))
        assert requests(made.body)["memory"] == request


@pytest.mark.parametrize(
    ("granted", "pending", "reason", "events"),
    [
        ("256Mi", None, "Resizing", []),
        ("256Mi", "Deferred", "ResizeDeferred", [("ResizeDeferred", True)]),
        ("256Mi", "Infeasible", "ResizeInfeasible", [("ResizeInfeasible", True)]),
        (DEFAULT_NEED, None, "Reserved", [("MemoryReserved", False)]),
    ],
)
def test_memory_counts_as_reserved_once_the_kubelet_grants_it(granted, pending, reason, events):
    owner = hosted()
    said = {
        "containerStatuses": [{"name": "keeper", "resources": {"requests": {"memory": granted}}}],
        "conditions": [{"type": "PodResizePending", "reason": pending}] if pending else [],
    }
    pod = reporting(owner, status=said)
    before = status(owner, pod)
    requests(pod.body)["memory"] = DEFAULT_NEED
    after = status(owner, pod)
    assert (actions(owner, pod), verdict(owner, pod).reason, after.ready) == ([], reason, "1/1")
    assert [(each.reason, each.warning) for each in decide_events(before, after)] == events
    assert status(owner.model_copy(update={"status": after}), pod) == after


def test_a_sidecar_is_not_resized_and_the_condition_gives_the_figure():
    owner = hosted(placement="Sidecar")
    pod = Replica(engine("web", "web", of=owner, nodeName="node0").body, reporting(hosted()).report)
    assert actions(owner, pod) == []
    assert verdict(owner, pod).reason == "RequestTooSmall"
    assert f"podTemplate.resources.requests.memory to at least {DEFAULT_NEED}" in verdict(owner, pod).message


@pytest.mark.parametrize(
    ("error", "reason", "seconds"),
    [
        (ApiError(404, "the server could not find the requested resource"), "ResizeRefused", 60),
        (ApiError(403, "exceeded quota"), "ResizeRefused", 60),
        (ApiError(404, 'pods "llama-daemon-0" not found'), "Resizing", 2),
    ],
)
def test_a_refused_resize_is_reported_and_tried_again_slowly(error, reason, seconds):
    written = []

    async def request(method, where, body, **_):
        if where.endswith("/resize"):
            raise error
        written.append(body)

    kube = SimpleNamespace(request=request, create=lambda body: asyncio.sleep(0))
    owner = hosted()
    seen = snapshot(owner, [reporting(owner)])
    decided = list(decide_replicas(seen, INSTALLATION))
    this = Pass(kube, Authority(new_key()), SimpleNamespace(leads=True), seen)
    assert asyncio.run(this.carry_out(decided)) == seconds
    assert written[0]["status"]["conditions"][-1]["reason"] == reason


def test_the_refusal_of_a_container_with_a_claim_is_explained():
    owner = hosted()
    seen = snapshot(owner, [reporting(owner, access=Access.DRA)], access=Access.DRA)
    refusal = 'Pod "llama-daemon-0" is invalid: spec: Forbidden: only cpu and memory resources are mutable'
    message = decide_status(seen, owner, None, refusal).conditions[-1].message
    assert "delete the pod" in message
    assert "DRA claim" in message


def test_a_parked_replica_stays_ready_and_status_lists_each_served_component_once():
    owner = cache(gpus=1, residency={"idleSeconds": 5})
    pod = replica(owner)
    pod.keeper.shards[0].tier, pod.keeper.shards[0].parked = "GPU", True
    pod.keeper.shards.add(key={"component": "vae"}, tier="GPU", retired=True)
    for rank in (0, 1):
        pod.keeper.shards.add(key={"component": "vae", "rank": rank}, tier="Host")
    now = status(owner, pod)
    assert (now.ready, actions(owner, pod)) == ("1/1", [])
    assert [each.to_json() for each in now.replica_statuses[0].components] == [
        {"name": "model", "tier": "GPU", "parked": True},
        {"name": "vae", "tier": "Host", "parked": False},
    ]


@pytest.mark.parametrize(("reason", "warns"), [("Promoted", False), ("NoRoom", False), ("RolledBack", True)])
def test_a_placement_is_told_once(reason, warns):
    owner = cache(gpus=1, tier="Auto")
    pod = replica(owner)
    assert "Placed" not in [each.reason for each in decide_events(Status(), status(owner, pod))]
    before, said = status(owner, pod), pod.keeper.placement
    said.reason, said.message, said.estimated_bytes = reason, "why", 5
    after = status(owner, pod)
    assert after.replica_statuses[0].placement.to_json() == dict(
        reason=reason, message="why", estimatedBytes=5
    )
    assert list(decide_events(before, after)) == [("Placed", f"llama-daemon-0: {reason}: why", warns, None)]
    assert list(decide_events(after, after)) == []
