"""What a pod, and any keeper in it, say about each condition."""

from datetime import datetime, timedelta

from weightcache.errors import CacheMissError
from weightcache.protocol.status import ConditionType, condition, parse_failure_line
from weightcache_operator.api.names import OUR_PREFIX, Object
from weightcache_operator.decisions.actions import Verdict
from weightcache_operator.decisions.checks import first_finding
from weightcache_operator.decisions.views import EnginePod, Pod, Replica
from weightcache_operator.pods.serve import with_volumes_named

# A Deployment gives up on progress as soon.
LONGEST_START = timedelta(minutes=10)
_ORDINARY_WAITS = (None, "ContainerCreating", "PodInitializing", "CrashLoopBackOff")
# The scheduler's words.
_WANTS_ROOM = ("Insufficient ", "cannot allocate all claims", "anti-affinity", "free ports", "Too many pods")
_UNBOUND = "unbound immediate PersistentVolumeClaims"  # as a new cache's socket volume is, for a moment


def replica_verdict(replica: Replica, kind: str) -> Verdict:
    verdict = _verdict(replica, kind)
    message = with_volumes_named(verdict.message, replica.body["spec"])
    return Verdict(verdict.holds, verdict.reason, f"{replica.name}: {message}")


def failure_of(replica: Replica) -> Verdict | None:
    """Why its keeper cannot run or last stopped. It stands through each retry, so that it does not flap."""
    if replica.ready:
        return None
    own = [
        each
        for each in _containers(replica)
        if not replica.has_own_keeper or each["name"].startswith(OUR_PREFIX)
    ]
    found = _container_failure(own, "Crashed", has_recovered=replica.report.has_recovered)
    reported = replica.report.failure
    return found or (Verdict(False, reported.reason, reported.message) if reported else None)


def engine_failure(engine: EnginePod) -> Verdict | None:
    """Of a pod that has been bound. It too stands through each retry."""
    if engine.holds("ContainersReady"):
        return None
    unready = [each for each in _containers(engine) if not each.get("ready")]
    if found := unschedulable(engine) or _container_failure(unready, "EngineCrashed", has_recovered=False):
        return found
    since = engine.condition("ContainersReady").get("lastTransitionTime", "")
    starts = [each.get("state", {}).get("running", {}).get("startedAt") for each in unready]
    if starts and all(start and start < since for start in starts):
        return Verdict(False, "EngineUnready", "it has been ready, and now fails its readiness probe")
    return None


def has_run(engine: EnginePod) -> bool:
    """Any of its own containers has, by now or before a restart."""
    statuses = engine.status.get("containerStatuses", ())
    return any(each.get("lastState") or each.get("state", {}).keys() - {"waiting"} for each in statuses)


def seconds_to_start(engine: EnginePod, replica: Replica, now: datetime) -> float:
    """What is left of the time that it has, from when both it runs and its weights are ready."""
    states = (each.get("state", {}) for each in engine.status.get("containerStatuses", [{}]))
    starts = [each.get("running", {}).get("startedAt") for each in states]
    running = max(datetime.fromisoformat(each) if each else now for each in starts)
    if replica.has_own_keeper and replica.keeper and replica.ready:  # its pod's readiness is the engine's
        began = running + timedelta(seconds=sum(each.seconds for each in replica.keeper.stage_times))
    else:
        loaded = replica.holds("Ready") and replica.condition("Ready").get("lastTransitionTime")
        began = max(running, datetime.fromisoformat(loaded) if loaded else now)
    return (began + LONGEST_START - now).total_seconds()


def failure_or_stall(engine: EnginePod, replica: Replica, now: datetime) -> Verdict | None:
    is_late = not engine.holds("ContainersReady") and seconds_to_start(engine, replica, now) <= 0
    stall = Verdict(False, "EngineUnready", f"it has not passed its probes in {LONGEST_START.seconds} s")
    return engine_failure(engine) or (stall if is_late else None)


def has_missed(engine: EnginePod) -> bool:
    return bool((failure := engine_failure(engine)) and failure.reason == CacheMissError.reason)


def unschedulable(pod: Pod) -> Verdict | None:
    found = _unscheduled(pod)
    return found if found and found.reason == "Unschedulable" and _UNBOUND not in found.message else None


def lacks_room(pod: Pod) -> bool:
    """Unlike a claim or a node that does not exist, the end of another pod could mend this."""
    found = unschedulable(pod)
    return bool(found and any(words in found.message for words in _WANTS_ROOM))


def lacks_config(pod: Pod) -> bool:
    """The kubelet waits for a Secret or a ConfigMap that a variable names."""
    reasons = (each.get("state", {}).get("waiting", {}).get("reason") for each in _containers(pod))
    return "CreateContainerConfigError" in reasons


def _containers(pod: Pod) -> list[Object]:
    return [*pod.status.get("initContainerStatuses", []), *pod.status.get("containerStatuses", [])]


def _container_failure(containers: list[Object], crash: str, *, has_recovered: bool) -> Verdict | None:
    for container in containers:
        state = container.get("state", {})
        waiting = state.get("waiting", {})
        if (reason := waiting.get("reason")) not in _ORDINARY_WAITS:
            reason = "ErrImagePull" if reason == "ImagePullBackOff" else reason  # they take turns
            return Verdict(False, reason, waiting.get("message", "its container cannot start"))
        earlier = {} if has_recovered else container.get("lastState", {})
        ended = state.get("terminated") or earlier.get("terminated")
        if ended and (ended["exitCode"] or waiting.get("reason") == "CrashLoopBackOff"):
            last_line = ended.get("message", "").strip().rpartition("\n")[2]
            if failure := parse_failure_line(last_line):
                return Verdict(False, failure.reason, failure.message)
            reason = "OutOfMemory" if ended.get("reason") == "OOMKilled" else crash
            message = f"container {container['name']} exited with status {ended['exitCode']}"
            return Verdict(False, reason, f"{message}; its last line: {last_line}" if last_line else message)
    return None


def _verdict(replica: Replica, kind: str) -> Verdict:
    if kind == ConditionType.SCHEDULED:
        return _unscheduled(replica) or Verdict(True, "Scheduled", f"on node {replica.node}")
    if found := first_finding((_unscheduled, failure_of, _unreachable, _being_set_up), replica):
        return found
    if replica.keeper is None:
        return Verdict(False, "Starting", "its keeper does not answer yet")
    reported = condition(replica.keeper, kind)
    return Verdict(reported.status, reported.reason, reported.message)


def _unscheduled(pod: Pod) -> Verdict | None:
    if pod.node:
        return None
    scheduling = pod.condition("PodScheduled")
    return Verdict(False, scheduling.get("reason", "Pending"), scheduling.get("message", "not yet scheduled"))


def _unreachable(replica: Replica) -> Verdict | None:
    if replica.keeper is None and replica.report.silent and replica.holds("ContainersReady"):
        return Verdict(False, "KeeperUnreachable", "the operator cannot reach it; check network policies")
    return None


def _being_set_up(replica: Replica) -> Verdict | None:
    if replica.keeper or replica.status.get("podIP") or replica.has_own_keeper:
        return None
    hint = "if that lasts, see its Events, and check that the node agent runs on its node"
    return Verdict(False, "Starting", f"its pod is being set up; {hint}")
