"""A pod with a new image, as a guest on a replica of the old one, where it shares each tensor that is equal.

A guest reads its checkpoint at every start, so it gets a replica of its own if there is a GPU for one.
"""

from weightcache.engines.registry import shares_across_releases
from weightcache_operator.api import names
from weightcache_operator.decisions.matching import proven_templates
from weightcache_operator.decisions.rollout import awaits_room, has_exceeded_quota
from weightcache_operator.decisions.snapshot import Snapshot
from weightcache_operator.decisions.views import EnginePod, Replica
from weightcache_operator.pods.target import weights_of
from weightcache_operator.pods.wiring import spec_hash


def is_guest(snapshot: Snapshot, engine: EnginePod, replica: Replica) -> bool:
    """The replica that this pod asks for would differ from that one in its image alone."""
    cache, spec, image = snapshot.cache, snapshot.spec_for(engine), replica.image
    if not (cache and spec and spec.dialect and image and image != spec.engine.image):
        return False
    can_share = shares_across_releases(spec.dialect.name, spec.transport) and not spec.in_engine_pod
    its_engine = cache.spec.engine.model_copy(update={"image": cache.spec.engine.image and image})
    its_spec, asked = cache.spec.model_copy(update={"engine": its_engine}), snapshot.asked_by(engine)
    expected = {
        names.ENGINE_ANNOTATION: spec.dialect.name,
        names.SPEC_HASH_ANNOTATION: spec_hash(its_spec),
        names.WEIGHTS_ANNOTATION: asked and weights_of(asked.with_image(image), its_spec),
    }
    return can_share and all(replica.annotation(name) == value for name, value in expected.items())


def hosts(snapshot: Snapshot, engine: EnginePod, suitable: list[Replica]) -> list[Replica]:
    """A lost guest's replacement goes back at once, since a build would take longer than its start."""
    is_refused = has_exceeded_quota(snapshot) or any(awaits_room(snapshot, each) for each in suitable)

    def is_needed(replica: Replica) -> bool:
        has_predecessor = any(map(engine.rolls_with, snapshot.engines_of(replica)))
        is_last_resort = has_predecessor and is_refused and not _will_have_room(snapshot, engine)
        return is_last_resort or engine.template in proven_templates(snapshot, replica)

    others = (each for each in snapshot.live_replicas if each.ready and each not in suitable)
    return [each for each in others if is_needed(each) and is_guest(snapshot, engine, each)]


def _will_have_room(snapshot: Snapshot, engine: EnginePod) -> bool:
    """An idle replica gives up its GPU. So will another, if a pod like this one has found a GPU."""
    for replica in (each for each in snapshot.own_replicas if each.node):
        alike = (each for each in snapshot.engines_of(replica) if each.template == engine.template)
        if not snapshot.engines_of(replica) or any(not is_guest(snapshot, at, replica) for at in alike):
            return True
    return False


def is_untried_guest(snapshot: Snapshot, engine: EnginePod, replica: Replica) -> bool:
    is_new = engine.template not in (None, *proven_templates(snapshot, replica))
    return is_new and is_guest(snapshot, engine, replica)


def awaited_by_guests(snapshot: Snapshot) -> str | None:
    for replica in snapshot.live_replicas:
        for engine in snapshot.engines_of(replica):
            if is_guest(snapshot, engine, replica):
                return (
                    f"a free GPU and a restart of {engine.workload}, as {replica.name} has another image "
                    f"than {engine.name}, which reads its checkpoint at each start"
                )
    return None
