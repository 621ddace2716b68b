"""What one replica's pod and keeper say about each condition."""

from weightcache.protocol.status import ConditionType, condition, parse_failure_line
from weightcache_operator.api.names import OUR_PREFIX
from weightcache_operator.decisions.actions import Verdict
from weightcache_operator.decisions.checks import first_finding
from weightcache_operator.decisions.views import Replica
from weightcache_operator.pods.serve import with_claims_named

_ORDINARY_WAITS = (None, "ContainerCreating", "PodInitializing", "CrashLoopBackOff")


def replica_verdict(replica: Replica, kind: str) -> Verdict:
    verdict = _verdict(replica, kind)
    message = with_claims_named(verdict.message, replica.body["spec"])
    return Verdict(verdict.holds, verdict.reason, f"{replica.name}: {message}")


def failure_of(replica: Replica) -> Verdict | None:
    """Why its keeper cannot run or last stopped. It stands through each retry, so that it does not flap."""
    if replica.ready:
        return None
    containers = [
        *replica.status.get("initContainerStatuses", []),
        *replica.status.get("containerStatuses", []),
    ]
    for container in containers:
        if replica.has_own_keeper and not container["name"].startswith(OUR_PREFIX):
            continue
        state = container.get("state", {})
        waiting = state.get("waiting", {})
        if waiting.get("reason") not in _ORDINARY_WAITS:
            return Verdict(False, waiting["reason"], waiting.get("message", "its container cannot start"))
        earlier = {} if replica.report.has_recovered else container.get("lastState", {})
        ended = state.get("terminated") or earlier.get("terminated")
        if ended and ended["exitCode"]:
            last_line = ended.get("message", "").strip().rpartition("\n")[2]
            if failure := parse_failure_line(last_line):
                return Verdict(False, failure.reason, failure.message)
            reason = "OutOfMemory" if ended.get("reason") == "OOMKilled" else "Crashed"
            message = f"container {container['name']} exited with status {ended['exitCode']}"
            return Verdict(False, reason, f"{message}; its last line: {last_line}" if last_line else message)
    reported = replica.report.failure
    return Verdict(False, reported.reason, reported.message) if reported else None


def _verdict(replica: Replica, kind: str) -> Verdict:
    if kind == ConditionType.SCHEDULED:
        return _unscheduled(replica) or Verdict(True, "Scheduled", f"on node {replica.node}")
    if found := first_finding((_unscheduled, failure_of, _unreachable, _being_set_up), replica):
        return found
    if replica.keeper is None:
        return Verdict(False, "Starting", "its keeper does not answer yet")
    reported = condition(replica.keeper, kind)
    return Verdict(reported.status, reported.reason, reported.message)


def _unscheduled(replica: Replica) -> Verdict | None:
    if replica.node:
        return None
    scheduling = replica.condition("PodScheduled")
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
