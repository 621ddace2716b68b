"""The webhook gives a pod an image volume if the cache's trials passed. Its replica may be a newer one."""

from collections.abc import Iterable, Iterator

from weightcache_operator.decisions.actions import Action, Bind
from weightcache_operator.decisions.binding import remake
from weightcache_operator.decisions.gates import hold
from weightcache_operator.decisions.snapshot import Snapshot
from weightcache_operator.installation import Installation
from weightcache_operator.pods.packages import has_image_volume
from weightcache_operator.pods.volume_trial import verdict_on


def image_volumes_work(snapshot: Snapshot) -> bool | None:
    """Beside every daemon pod that has been tried. None if none has."""
    verdicts = {verdict_on(each.body) for each in snapshot.replicas if each.live} - {None}
    return all(verdicts) if verdicts else None


def confirming_image_volumes(
    actions: Iterable[Action], snapshot: Snapshot, installation: Installation
) -> Iterator[Action]:
    """The same actions, except that no pod is bound where its packages may not mount."""
    for action in actions:
        match action:
            case Bind(engine, replica) if (
                installation.image_volumes is None
                and has_image_volume(engine.body["spec"])
                and not (works := verdict_on(replica.body))
            ):
                if works is None:
                    message = f"it waits for the trial of image volumes beside {replica.name}"
                    yield from hold(engine, "NoReplica", message)
                else:
                    message = f"it was admitted with an image volume, which fails beside {replica.name}"
                    yield from remake(engine, snapshot, message)
            case _:
                yield action
