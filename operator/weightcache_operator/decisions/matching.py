"""Which replicas hold the weights that an engine pod means."""

from weightcache_operator.api import names
from weightcache_operator.decisions.snapshot import Snapshot
from weightcache_operator.decisions.views import EnginePod, Replica
from weightcache_operator.pods.wiring import served

_REMEMBERED_TEMPLATES = 4


def serves_otherwise(snapshot: Snapshot, engine: EnginePod, replica: Replica) -> bool:
    """Than the spec now says. A server's pod may repeat the old values, and only its start could tell."""
    cache = snapshot.cache
    spec = snapshot.spec_for(engine) if replica.has_own_keeper else cache and cache.spec
    if not (spec and (spec.dialect or engine.annotation(names.ENGINE_ANNOTATION))):
        return False
    is_alike = replica.annotation(names.SERVES_ANNOTATION) == served(spec)
    return not (is_alike or snapshot.has_current_spec(replica))


def lacks_group(snapshot: Snapshot, engine: EnginePod) -> bool:
    is_in_a_set = engine.label(names.SET_LABEL) or engine.label(names.WORKER_LABEL)
    return bool((spec := snapshot.spec_for(engine)) and spec.nodes > 1 and not is_in_a_set)


def suitable(snapshot: Snapshot, engine: EnginePod) -> list[Replica]:
    current = [] if lacks_group(snapshot, engine) else snapshot.current_replicas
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
