"""Puts a container's Python script under `weightcache run`, where its pod asks for that."""

import posixpath
import re
from collections.abc import Sequence

from weightcache.engines.dialect import INTERCEPT_VARIABLE
from weightcache_operator.api.core import Container, PodBody
from weightcache_operator.api.names import CONTAINERS_ANNOTATION, PRELOAD_ANNOTATION, RUN_ANNOTATION
from weightcache_operator.pods import invocations, keeper
from weightcache_operator.pods.parts import UnwirableError, restart_policy

_MODES = {"fork": [], "standby": ["--standby"]}
_RUN = [*keeper.PROGRAM[1:], "run"]  # in the container's own interpreter
_PYTHON = re.compile(r"python(3(\.\d+)?t?)?")
_PLAIN_SWITCHES = "[bBdOPqRsuv]*"
_SWITCHES = re.compile(f"-{_PLAIN_SWITCHES}([WX].*)?")
_MODULE_SWITCH = re.compile(f"-({_PLAIN_SWITCHES})m(.*)")
_MODULE = re.compile(r"[^\W\d]\w*(\.[^\W\d]\w*)*")


def mode_of(pod: PodBody) -> str | None:
    annotations = pod["metadata"]["annotations"]
    if RUN_ANNOTATION not in annotations:
        if PRELOAD_ANNOTATION in annotations:
            raise UnwirableError(f"{PRELOAD_ANNOTATION} needs the annotation {RUN_ANNOTATION}: fork")
        return None
    if (mode := annotations[RUN_ANNOTATION]) not in _MODES:
        raise UnwirableError(f"{RUN_ANNOTATION} must be fork or standby, not {mode!r}")
    return mode


def run_arguments(pod: PodBody, container: Container) -> list[str]:
    """What goes between `weightcache run` and the engine, in a pod that has the annotation."""
    if (restart := restart_policy(pod["spec"], container)) == "never":
        raise UnwirableError(f"{RUN_ANNOTATION} restarts the engine: set restartPolicy to OnFailure")
    return [*_flags(pod), f"--restart={restart}", "--"]


def wire(pod: PodBody, containers: list[Container]) -> None:
    for container in containers if mode_of(pod) else ():
        arguments = run_arguments(pod, container)
        _split_module_switch(container)
        words = invocations.words_of(container)
        if (at := _script_at(invocations.expanded(container, words))) is None:
            raise UnwirableError(_how_to_run(container, _flags(pod), len(containers) > 1))
        if words[at : at + len(_RUN)] == _RUN:
            raise UnwirableError(f"its command already has `weightcache run`: remove {RUN_ANNOTATION}")
        invocations.insert(container, at, [*_RUN, *arguments])


def unheeded(pod: PodBody) -> list[str]:
    """Warnings for a copy of a wired pod, whose commands stay as they are."""
    containers = pod["spec"].get("containers") or ()
    commands = [" ".join(invocations.words_of(each)) for each in containers]
    variables = (at for each in containers for at in each.get("env", ()))
    commands += [str(each.get("value")) for each in variables if each["name"] == INTERCEPT_VARIABLE]
    runs = [each.partition(" ".join(_RUN))[2].partition(" -- ")[0].split() for each in commands]
    modes = {"standby" if "--standby" in flags else "fork" for flags in runs if flags}
    mode = pod["metadata"]["annotations"].get(RUN_ANNOTATION)
    warning = f"{RUN_ANNOTATION} does not change a copy of a wired pod: make it from its template"
    return [] if mode is None or mode in modes else [warning]


def _flags(pod: PodBody) -> list[str]:
    annotations = pod["metadata"]["annotations"]
    return [*_MODES[annotations[RUN_ANNOTATION]], *_preload(annotations.get(PRELOAD_ANNOTATION))]


def _preload(given: str | None) -> list[str]:
    if given is None:
        return []
    modules = given.replace(",", " ").split()
    if wrong := [each for each in modules if not _MODULE.fullmatch(each)]:
        raise UnwirableError(f"{PRELOAD_ANNOTATION} must list Python modules, and {wrong[0]!r} is none")
    return [f"--preload={','.join(modules)}"]


def _split_module_switch(container: Container) -> None:
    """`-umapp` becomes `-u -m app`, so that `run` can go before the `-m`."""
    words = invocations.expanded(container, invocations.words_of(container))
    at = _after_switches(words)
    if at < len(words) and (joined := _MODULE_SWITCH.fullmatch(words[at])):
        switches, module = joined.groups()
        parts = [switches and f"-{switches}", "-m", module]
        invocations.replace(container, at, list(filter(None, parts)))


def _script_at(words: Sequence[str]) -> int | None:
    if (at := _after_switches(words)) >= len(words):
        return None
    is_module = words[at] == "-m" and at + 1 < len(words)
    return at if is_module or not words[at].startswith("-") else None


def _after_switches(words: Sequence[str]) -> int:
    """Python comes first, or behind the `--` of an init such as tini."""
    starts = (at for at in range(len(words)) if at == 0 or words[at - 1] == "--")
    at = next((at for at in starts if _PYTHON.fullmatch(posixpath.basename(words[at]))), len(words)) + 1
    while at < len(words) and words[at] != "-" and (switches := _SWITCHES.fullmatch(words[at])):
        at += 2 if switches[1] in ("W", "X") else 1
    return at


def _how_to_run(container: Container, flags: Sequence[str], has_others: bool) -> str:
    own = " ".join([*keeper.PROGRAM, "run", *flags, "-- SCRIPT"])
    others = f". If it is not the engine, name the one that is in {CONTAINERS_ANNOTATION}"
    return (
        f"{RUN_ANNOTATION} needs `python3 SCRIPT` or `python3 -m MODULE`, with each a word of its own, as "
        f"the command of container {container.get('name')}. "
        "If the image's entrypoint is that, write it out as `command`. "
        f"In a shell script, write `exec {own}` and remove the annotation{others if has_others else ''}"
    )
