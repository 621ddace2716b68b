"""Views of a cache's pods."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import cached_property
from typing import Any

from pydantic import ValidationError

from weightcache.protocol import messages as pb
from weightcache_operator.api import names
from weightcache_operator.api.asked import ASKED_VARIABLE, Asked, digest_of
from weightcache_operator.api.core import PodBody
from weightcache_operator.api.spec import Workload
from weightcache_operator.pods.gpus import claimed_by
from weightcache_operator.pods.keeper import users_claims
from weightcache_operator.pods.ownership import controller_uid, is_going, ranked
from weightcache_operator.pods.parts import containers_of
from weightcache_operator.pods.workloads import revision_of, workload_of

# A pod that its kubelet refuses would otherwise be made again in a tight loop.
_REPLACE_AFTER = timedelta(seconds=30)


@dataclass(frozen=True)
class Pod:
    body: PodBody

    @property
    def name(self) -> str:
        return self.body["metadata"]["name"]

    @property
    def uid(self) -> str:
        return self.body["metadata"]["uid"]

    @property
    def node(self) -> str | None:
        return self.body["spec"].get("nodeName") or None

    @property
    def status(self) -> Mapping[str, Any]:
        return self.body.get("status") or {}

    @property
    def terminating(self) -> bool:
        return is_going(self.body)

    @property
    def finished(self) -> bool:
        return self.status.get("phase") in ("Succeeded", "Failed")

    @property
    def live(self) -> bool:
        return not (self.terminating or self.finished)

    @property
    def has_own_keeper(self) -> bool:
        """An engine pod with `Sidecar` placement."""
        is_engine = self.label(names.ROLE_LABEL) == names.ENGINE_ROLE
        return is_engine and bool(self.annotation(names.SPEC_HASH_ANNOTATION))

    @property
    def gated(self) -> bool:
        return {"name": names.SCHEDULING_GATE} in self.body["spec"].get("schedulingGates", [])

    @property
    def gpu_claim(self) -> str | None:
        """The ResourceClaim that a daemon pod and its engines share."""
        return claimed_by(self.body["spec"])

    @property
    def volume_claims(self) -> set[str]:
        """Those that its user chose."""
        return users_claims(self.body["spec"].get("volumes", ()))

    @property
    def will_be_made_again(self) -> bool:
        return controller_uid(self.body) is not None

    def holds(self, kind: str) -> bool:
        return self.condition(kind).get("status") == "True"

    @property
    def created(self) -> str:
        return self.body["metadata"]["creationTimestamp"]

    def age(self, now: datetime) -> timedelta:
        return now - datetime.fromisoformat(self.created)

    def annotation(self, name: str) -> str | None:
        return self.body["metadata"].get("annotations", {}).get(name) or None

    def label(self, name: str) -> str | None:
        return self.body["metadata"]["labels"].get(name) or None

    def condition(self, kind: str) -> Mapping[str, Any]:
        return next((each for each in self.status.get("conditions", []) if each["type"] == kind), {})


@dataclass(frozen=True)
class EnginePod(Pod):
    @property
    def waiting(self) -> bool:
        """For the operator to lift its scheduling gate."""
        return self.live and self.gated

    @property
    def is_tied_to_claim(self) -> bool:
        """Nothing would make it again, so it must keep the claim that it was admitted with."""
        return bool(self.gpu_claim) and not self.will_be_made_again

    @property
    def had_a_claim(self) -> bool:
        """For its GPUs, as its target's template wrote it."""
        return bool(self.asked and self.asked.devices)

    @property
    def daemon_uid(self) -> str | None:
        """The replica that it is bound to. A gated pod may be a copy that carries old annotations."""
        return None if self.gated else self.annotation(names.DAEMON_UID_ANNOTATION)

    @property
    def node_rank(self) -> int:
        text = self.label(names.WORKER_LABEL) or ""
        return int(text) if text.isdecimal() else 0

    @property
    def spans_nodes(self) -> bool:
        return (self.annotation(names.SET_SIZE_ANNOTATION) or "1") != "1"

    @cached_property
    def workload(self) -> Workload | None:
        return workload_of(self.body)

    @cached_property
    def template(self) -> str | None:
        """Pods that agree in this were written and wired alike."""
        parts = [str(self.workload), revision_of(self.body), self.annotation(names.WIRING_ANNOTATION)]
        return digest_of(parts) if self.workload else None

    def rolls_with(self, other: "EnginePod") -> bool:
        """One of the two is to replace the other."""
        return self.workload == other.workload and self.template != other.template

    @cached_property
    def asked(self) -> Asked | None:
        variables = reversed(self.body["spec"]["containers"][0].get("env", []))
        text = next((each.get("value") for each in variables if each["name"] == ASKED_VARIABLE), None)
        with suppress(ValidationError):
            return Asked.model_validate_json(text) if text else None
        return None


@dataclass(frozen=True)
class KeeperReport:
    """From one keeper."""

    # None while it does not answer.
    status: pb.Status | None = None
    # Why it last failed, until it is ready.
    failure: pb.Condition | None = None
    # It has not answered for longer than a restart takes.
    silent: bool = False
    # The keeper that gave `status` has been ready.
    was_ready: bool = False

    @property
    def has_recovered(self) -> bool:
        return self.status is not None and self.was_ready


@dataclass(frozen=True)
class Replica(Pod):
    """A pod with a keeper in it."""

    report: KeeperReport = KeeperReport()

    @property
    def keeper(self) -> pb.Status | None:
        return self.report.status

    @property
    def index(self) -> int:
        suffix = self.name.removesuffix(ranked("", self.node_rank)).rpartition("-")[2]
        return int(suffix) if suffix.isdecimal() else 0

    @property
    def node_rank(self) -> int:
        """Above 0 for a follower, which is part of its leader's replica and none by itself."""
        text = self.annotation(names.NODE_RANK_ANNOTATION) or ""
        return int(text) if text.isdecimal() and not self.has_own_keeper else 0

    def seconds_until_replaced(self, now: datetime) -> float:
        """Once it has finished."""
        return (_REPLACE_AFTER - self.age(now)).total_seconds()

    @property
    def gpus(self) -> list[str]:
        return self.keeper.config.gpus[:] if self.keeper else []

    @property
    def image(self) -> str | None:
        """Its keeper's, if that has a container of its own."""
        containers = containers_of(self.body["spec"])
        keepers = (names.KEEPER_CONTAINER, names.SIDECAR_CONTAINER)
        return next((each["image"] for each in containers if each["name"] in keepers), None)

    @property
    def knows_its_gpus(self) -> bool:
        return bool(self.gpus) or not self.annotation(names.ACCESS_ANNOTATION)

    @property
    def ready(self) -> bool:
        return self.live and self.keeper is not None and self.keeper.ready

    @property
    def forced_out(self) -> bool:
        """Even a forced deletion shows the pod for a moment, and for longer if it has a finalizer."""
        return self.body["metadata"].get("deletionGracePeriodSeconds") == 0

    @property
    def evicted_by_kubelet(self) -> bool:
        """With no grace to speak of, and no deletion to see."""
        by_kubelet = self.condition("DisruptionTarget").get("reason") == "TerminationByKubelet"
        return by_kubelet and not self.has_own_keeper
