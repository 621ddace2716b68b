"""Which replicas hold the weights that an engine pod means."""

from weightcache_operator.api import names
from weightcache_operator.decisions.snapshot import Snapshot
from weightcache_operator.decisions.views import EnginePod, Replica
from weightcache_operator.pods.misses import objection

_REMEMBERED_TEMPLATES = 4


def miss(snapshot: Snapshot, engine: EnginePod) -> str | None:
    """Why it could not attach to a replica of the current spec, as far as the pod shows."""
    cache, spec = snapshot.cache, snapshot.spec_for(engine)
    if not (cache and spec and spec.dialect):
        return None
    images = {each.get("image") for each in engine.body["spec"]["containers"]}
    earlier = {each.image for each in snapshot.outdated_replicas}
    if spec.engine.image not in images and images & earlier and not spec.in_engine_pod:
        return f"the image is not {spec.engine.image}, and the versions must agree"
    return objection(engine.body, spec, None if spec.target_ref else cache.resolved)


def told_of_miss(snapshot: Snapshot, engine: EnginePod) -> tuple[str, str] | None:
    """The reason and the message for its gate."""
    differences = miss(snapshot, engine)
    return (
        ("CacheMiss", f"it would miss WeightCache {snapshot.key.name}: {differences}")
        if differences
        else None
    )


def suitable(snapshot: Snapshot, engine: EnginePod) -> list[Replica]:
    current = [] if miss(snapshot, engine) else snapshot.current_replicas
    return [
        *(each for each in current if _is_what_it_asks(snapshot, engine, each)),
        *(each for each in snapshot.outdated_replicas if each.ready and has_served(snapshot, engine, each)),
    ]


def _is_what_it_asks(snapshot: Snapshot, engine: EnginePod, replica: Replica) -> bool:
    """A pod that differs from the one that an unproven replica was made for may be its mend."""
    if not (asked := snapshot.asked_by(engine)):
        return True
    is_sound = replica.ready or replica.report.has_recovered
    is_same = replica.annotation(names.ASKED_ANNOTATION) == asked.digest
    return is_same or (is_sound and replica.annotation(names.WEIGHTS_ANNOTATION) == asked.weights)


def has_served(snapshot: Snapshot, engine: EnginePod, outdated: Replica) -> bool:
    """So a lost pod is replaced while a new spec loads or fails, and no new kind of pod gets old weights."""

    def contents(replica: Replica) -> list[str | None]:
        return [replica.annotation(each) for each in (names.SPEC_HASH_ANNOTATION, names.WEIGHTS_ANNOTATION)]

    alike = (each for each in snapshot.own_replicas if contents(each) == contents(outdated))
    is_proven = any(engine.template in proven_templates(snapshot, each) for each in alike)
    return is_proven and not snapshot.has_current_spec(outdated)


def proven_templates(snapshot: Snapshot, replica: Replica) -> list[str]:
    now = sorted({at.template for at in snapshot.engines_of(replica) if at.template and at.holds("Ready")})
    earlier = [each for each in snapshot.last_said(replica).templates or () if each not in now]
    return [*earlier, *now][-max(_REMEMBERED_TEMPLATES, len(now)) :]
