"""Decides how to wire a pod. Whatever it guesses, the controller confirms before the pod can start."""

import random
import re

from weightcache_operator.admission.claims import take_gpu_claim
from weightcache_operator.admission.mirror import Mirror
from weightcache_operator.api import names
from weightcache_operator.api.core import PodBody
from weightcache_operator.api.spec import Access, Engine, Spec
from weightcache_operator.api.types import Metadata, WeightCache
from weightcache_operator.installation import Installation
from weightcache_operator.kube import Kube
from weightcache_operator.pods import gpus, target
from weightcache_operator.pods.engine import engine_containers, inject, is_copy
from weightcache_operator.pods.ownership import ranked
from weightcache_operator.pods.parts import UnwirableError
from weightcache_operator.pods.wiring import Wiring
from weightcache_operator.pods.workloads import auto_name, workload_of
from weightcache_operator.routes import guess_route

_DEFAULT_SPEC = Spec(model="/unknown", engine=Engine(image="unknown"))


async def admit(
    kube: Kube, mirror: Mirror, installation: Installation, namespace: str, pod: PodBody
) -> list[str]:
    """Change the pod in place, and return warnings for its author."""
    name = pod["metadata"]["labels"][names.CACHE_LABEL]
    if not re.fullmatch(names.NAME_FORM, name):
        raise UnwirableError(f"the label {names.CACHE_LABEL} must name a WeightCache, not {name!r}")
    if pod["spec"].get("nodeName"):
        raise UnwirableError("a pod with a WeightCache waits at a scheduling gate: remove nodeName")
    pod["metadata"].setdefault("annotations", {})
    cache, asked = await _cache_for(mirror, namespace, name, pod), None
    given, devices = cache.spec if cache else _DEFAULT_SPEC, {}
    if given.gpus and not (given.in_engine_pod or is_copy(pod["spec"])):
        devices = await take_gpu_claim(kube, installation.device_class, namespace, pod)
    if cache and given.target_ref and not is_copy(pod["spec"]):
        asked = target.ask(pod, engine_containers(pod), given, devices)
        cache = cache.completed_by(asked)
    name, spec = (cache.metadata.name, cache.spec) if cache else (name, _DEFAULT_SPEC)
    resolved = cache.resolved if cache else None
    access, handover, _ = await guess_route(kube, installation, spec, resolved)
    claim = None
    if access is Access.DRA and not spec.in_engine_pod:
        claim = group_claim(name, cache, pod) if cache and spec.nodes > 1 else guess_claim(name, cache)
    wiring = Wiring.of(spec, access, handover)
    if (mounts := installation.image_volumes) is None:
        # A wrong guess costs the pod, which only a workload makes again at no cost.
        mounts = bool(resolved and resolved.image_volumes and workload_of(pod))
    warnings = inject(pod, cache, wiring, installation.operator_image, claim, mounts, asked)
    if devices and not (asked and access is Access.DRA):
        warnings.append(
            "dropped the pod's claim for GPUs with any selectors and config: its WeightCache chooses"
        )
        pod["metadata"]["annotations"][names.CHANGES_ANNOTATION] = "\n".join(warnings)
    missing = f"there is no WeightCache {name} in this namespace; the pod will wait for it"
    return warnings if cache else [missing, *warnings]


async def _cache_for(mirror: Mirror, namespace: str, name: str, pod: PodBody) -> WeightCache | None:
    """For `auto` it may be one that the controller has yet to make."""
    labels, is_auto = pod["metadata"]["labels"], name == names.AUTO_CACHE
    cache = await mirror.get(namespace, name, is_expected=not is_auto)
    if cache or not is_auto:
        labels.pop(names.OWNER_LABEL, None)
        return cache
    if is_copy(pod["spec"]) and names.OWNER_LABEL in labels:
        return await mirror.get(namespace, labels[names.OWNER_LABEL])
    if not (workload := workload_of(pod)):
        raise UnwirableError(
            f"{names.CACHE_LABEL}: {name} needs a Deployment, a StatefulSet or a LeaderWorkerSet: "
            "make a WeightCache, and put its name in the label"
        )
    name = labels[names.OWNER_LABEL] = auto_name(workload)
    metadata = Metadata(name=name, namespace=namespace, uid="", generation=0, resource_version="")
    coming = WeightCache(metadata=metadata, spec=Spec(target_ref=workload))
    return await mirror.get(namespace, name) or coming


def group_claim(name: str, cache: WeightCache, pod: PodBody) -> str:
    """LeaderWorkerSet's own webhook may come after this one, and only then does a worker have its index."""
    metadata = pod["metadata"]
    labels, leader = metadata["labels"], metadata.get("annotations", {}).get(names.LEADER_NAME_ANNOTATION)
    index = labels.get(names.WORKER_LABEL) or (leader and labels.get("apps.kubernetes.io/pod-index")) or ""
    taken = (each.resource_claim for each in cache.status.replica_statuses if leader in (each.engines or ()))
    # A group's pods are admitted at once, and must guess alike.
    seed = f"{leader or metadata.get('name')} {cache.metadata.resource_version}"
    return ranked(next(taken, None) or guess_claim(name, cache, seed), int(index) if index.isdecimal() else 0)


def guess_claim(name: str, cache: WeightCache | None, seed: str | None = None) -> str:
    """At random among the best, as many pods may be admitted on one status."""
    if cache is None:
        return gpus.claim_name(name, 0)
    ranks = {
        each.resource_claim: (
            bool(each.awaited),
            each.engine_pods < (cache.spec.slots or 1),
            each.stage == "Ready",
        )
        for each in cache.status.replica_statuses
        if each.resource_claim and (each.up_to_date or each.awaited)
    }
    chance = random.Random(seed)
    if not ranks:
        return gpus.claim_name(name, chance.randrange(cache.spec.replicas or 1))
    best = max(ranks.values())
    return chance.choice([claim for claim, rank in ranks.items() if rank == best])
