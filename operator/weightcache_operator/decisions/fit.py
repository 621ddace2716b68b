"""Whether a pod's own constraints allow a node. Binding cannot be undone, so the scheduler is too late."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial

from weightcache_operator.api.core import PodBody, PodSpec
from weightcache_operator.api.names import GPU_TOLERATION, Object, ReadOnly
from weightcache_operator.decisions.checks import first_finding
from weightcache_operator.pods.selectors import REQUIRED, Fit, meets, selects, tolerates

_CORDON = {"key": "node.kubernetes.io/unschedulable", "effect": "NoSchedule"}


def objection(pod: PodBody, node: Object, neighbours: Iterable[tuple[PodBody, Object]] = ()) -> str | None:
    """`neighbours` are other pods of its namespace, each with its node."""
    checks = (_node_selector, _node_affinity, _taints, partial(_anti_affinity, neighbours))
    return first_finding(checks, pod["spec"], node)


def keepers_fit(specs: Sequence[PodSpec], node: Object) -> Fit:
    """For a pod with all their constraints. The API server explains a malformed one as it refuses the pod."""
    try:
        if any(first_finding((_node_selector, _node_affinity), each, node) for each in specs):
            return Fit.RULED_OUT
        tolerations = [GPU_TOLERATION, *(at for each in specs for at in each.get("tolerations", ()))]
        return Fit.TAINTED if _taints({"tolerations": tolerations}, node) else Fit.OPEN
    except (AttributeError, LookupError, TypeError):
        return Fit.OPEN


def _node_selector(spec: PodSpec, node: Object) -> str | None:
    return None if spec.get("nodeSelector", {}).items() <= _labels(node).items() else "its nodeSelector"


def _node_affinity(spec: PodSpec, node: Object) -> str | None:
    required = spec.get("affinity", {}).get("nodeAffinity", {}).get(REQUIRED)
    is_allowed = not required or any(_term_allows(term, node) for term in required["nodeSelectorTerms"])
    return None if is_allowed else "its node affinity"


def _taints(spec: PodSpec, node: Object) -> str | None:
    cordon = [_CORDON] * bool(node.get("spec", {}).get("unschedulable"))
    for taint in (*node.get("spec", {}).get("taints", ()), *cordon):
        tolerated = any(tolerates(each, taint) for each in spec.get("tolerations", ()))
        if taint["effect"] != "PreferNoSchedule" and not tolerated:
            return f"the taint {taint['key']}"
    return None


def _anti_affinity(neighbours: Iterable[tuple[PodBody, Object]], spec: PodSpec, node: Object) -> str | None:
    terms = spec.get("affinity", {}).get("podAntiAffinity", {}).get(REQUIRED, ())
    is_repelled = any(
        _repels(term, other, node, at) for other, at in (neighbours if terms else ()) for term in terms
    )
    return "its pod anti-affinity" if is_repelled else None


def _labels(body: ReadOnly) -> Mapping[str, str]:
    labels: Mapping[str, str] = body["metadata"].get("labels", {})
    return labels


def _term_allows(term: Object, node: Object) -> bool:
    on_labels, on_fields = term.get("matchExpressions", ()), term.get("matchFields", ())
    fields = {"metadata.name": node["metadata"]["name"]}
    checks = [
        *(meets(_labels(node), each) for each in on_labels),
        *(meets(fields, each) for each in on_fields),
    ]
    return bool(checks) and all(checks)


def _repels(term: Object, other: ReadOnly, node: Object, its_node: Object) -> bool:
    selector, domain = term.get("labelSelector"), _labels(node).get(term["topologyKey"])
    if domain is None or domain != _labels(its_node).get(term["topologyKey"]):
        return False
    namespace = other["metadata"]["namespace"]
    if term.get("namespaceSelector") or namespace not in term.get("namespaces", [namespace]):
        return False  # about other namespaces, which only the scheduler can judge
    return selects(selector, _labels(other))
