"""Which engine pods get a NetworkPolicy of ours."""

from collections.abc import Iterator

from weightcache.engines.registry import DIALECTS
from weightcache_operator.api import names
from weightcache_operator.decisions.actions import Action, Create, Delete, Wake
from weightcache_operator.decisions.snapshot import Snapshot
from weightcache_operator.pods.ownership import owned_by
from weightcache_operator.pods.policies import OURS, engine_policy
from weightcache_operator.pods.selectors import selects

_POLL_SECONDS = 30  # policies send us no events


def decide_policies(snapshot: Snapshot) -> Iterator[Action]:
    """Policies add up. Where the user's own isolates a pod, ours could only open more, so it has none."""
    if snapshot.policies is None:
        return
    by_name = {each["metadata"]["name"]: each for each in snapshot.policies}
    users = [
        each["spec"].get("podSelector", {})
        for each in snapshot.policies
        if "Ingress" in each["spec"]["policyTypes"]
        and not selects({"matchLabels": OURS}, each["metadata"].get("labels", {}))
    ]
    for engine in (each for each in snapshot.engines if each.live and each.spans_nodes):
        ours = by_name.get(owned_by(engine.body)["name"])
        dialect = DIALECTS.get(engine.annotation(names.ENGINE_ANNOTATION) or "")
        if any(selects(each, engine.body["metadata"]["labels"]) for each in users):
            if ours:
                yield Delete(ours, "Superseded", f"another NetworkPolicy selects {engine.name}")
        # What a policy does to a pod on its node's network is not defined.
        elif dialect and not (ours or engine.body["spec"].get("hostNetwork")):
            yield Create(engine_policy(engine.body, dialect))
    yield Wake(_POLL_SECONDS)
