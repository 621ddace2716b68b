"""SGLang's daemon serves only its own user."""

import re

from weightcache_operator.api.names import Object
from weightcache_operator.api.spec import Access
from weightcache_operator.specs.invocations import words_of
from weightcache_operator.specs.parts import UNPRIVILEGED_UID, UnwirableError, give_home
from weightcache_operator.specs.wiring import Wiring

_ROOTS_HOME = re.compile(r"(?<![\w./-])/root(?![\w.-])")
_FIELD = "the WeightCache's podTemplate.securityContext.runAsUser"


def uid_in(pod: Object, container: Object) -> int:
    """An image's own user cannot be seen from here, so ours stands in for it."""
    given = _given_uid(pod, container)
    return UNPRIVILEGED_UID if given is None else given


def match(pod: Object, container: Object, uid: int, wiring: Wiring, warnings: list[str]) -> None:
    given, name = _given_uid(pod, container), container["name"]
    if given not in (None, uid):
        raise UnwirableError(
            f"container {name} runs as uid {given}, and the daemon serves only its own, {uid}: "
            f"set {_FIELD} to {given}"
        )
    if given is not None or wiring.access is Access.SAME_CONTAINER:
        return
    if uid and (sign := _sign_of_root(container)):
        raise UnwirableError(
            f"container {name} {sign}, and would run as its daemon's uid, {uid}: "
            f"set {'its runAsUser' if wiring.sidecar else _FIELD} to 0, or else its runAsUser to {uid}"
        )
    container["securityContext"] = {**(container.get("securityContext") or {}), "runAsUser": uid}
    if uid:
        give_home(pod, container)
        warnings.append(f"container {name} will run as uid {uid}, since its daemon serves no other")


def _given_uid(pod: Object, container: Object) -> int | None:
    uids = ((each.get("securityContext") or {}).get("runAsUser") for each in (container, pod))
    return next((uid for uid in uids if uid is not None), None)


def _sign_of_root(container: Object) -> str | None:
    """A volume under /root is none by itself: the new HOME leaves it unused."""
    context = container.get("securityContext") or {}
    if context.get("privileged") or (context.get("capabilities") or {}).get("add"):
        return "has privileges that only root keeps"
    texts = [*words_of(container), *(str(each.get("value")) for each in container.get("env") or ())]
    return "names a path under /root" if any(map(_ROOTS_HOME.search, texts)) else None
