"""The memory request of a keeper that has weights in host memory."""

from collections.abc import Mapping
from decimal import Decimal
from typing import Any

from kubernetes.utils import parse_quantity

from weightcache_operator.api.core import Container

BASE_MEBIBYTES = 256


def needed(host_bytes: int) -> str:
    return f"{BASE_MEBIBYTES - (-host_bytes >> 20)}Mi"


def _amount(quantity: str | int) -> Decimal:
    return Decimal(parse_quantity(quantity))


def exceeds_limit(need: str, resources: Mapping[str, Any]) -> bool:
    limit = resources.get("limits", {}).get("memory")
    return limit is not None and _amount(limit) < _amount(need)


def is_requested(need: str, resources: Mapping[str, Any]) -> bool:
    """The API server takes a limit for the request that is left out."""
    amounts = {**resources.get("limits", {}), **resources.get("requests", {})}
    return _amount(amounts.get("memory", 0)) >= _amount(need)


def should_raise(need: str, resources: Mapping[str, Any]) -> bool:
    """A user's request is a floor, and their limit a ceiling."""
    return not (is_requested(need, resources) or exceeds_limit(need, resources))


def cover(container: Container, host_bytes: int) -> None:
    if host_bytes and should_raise(need := needed(host_bytes), container["resources"]):
        container["resources"]["requests"]["memory"] = need
