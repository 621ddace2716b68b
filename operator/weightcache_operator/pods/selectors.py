"""Kubernetes' label selectors and tolerations."""

from collections.abc import Mapping
from enum import Enum, auto

from weightcache_operator.api.names import Object

REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"


class Fit(Enum):
    """How a node suits a pod. Taints come and go, as while a node starts."""

    RULED_OUT = auto()
    TAINTED = auto()
    OPEN = auto()


def selects(selector: Object | None, labels: Mapping[str, str]) -> bool:
    return (
        selector is not None
        and selector.get("matchLabels", {}).items() <= labels.items()
        and all(meets(labels, each) for each in selector.get("matchExpressions", ()))
    )


def meets(labels: Mapping[str, str], requirement: Object) -> bool:
    value, values = labels.get(requirement["key"]), requirement.get("values", ())
    operator: str = requirement["operator"]
    match operator:
        case "In" | "NotIn":
            return (value in values) == (operator == "In")
        case "Exists" | "DoesNotExist":
            return (value is not None) == (operator == "Exists")
        case _:
            return compares(value or "", operator, values[0])


def tolerates(toleration: Object, taint: Object) -> bool:
    for field in ("key", "effect"):
        if toleration.get(field) and toleration[field] != taint[field]:
            return False
    operator, given, value = toleration.get("operator"), toleration.get("value", ""), taint.get("value", "")
    if operator in ("Gt", "Lt"):
        return compares(value, operator, given)
    return bool(operator == "Exists" or given == value)


def compares(value: str, operator: str, bound: str) -> bool:
    try:
        return int(value) > int(bound) if operator == "Gt" else int(value) < int(bound)
    except ValueError:
        return False
