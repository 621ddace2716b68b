"""The memory request of a keeper's container, in which its builders run too."""

import math
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

from kubernetes.utils import parse_quantity

from weightcache.engines.registry import SERVERS
from weightcache_operator.api.core import Container
from weightcache_operator.api.spec import Spec
from weightcache_operator.api.template import Resources

_KEEPER_MEBIBYTES = 256
# For one rank, from docs/benchmarks.md. A build by vLLM peaked at 2,635 MiB, and SGLang's is not measured.
_SERVER_MEBIBYTES = 3072
# Any other builder took about 660 MiB beyond its imports.
_BUILDER_MEBIBYTES = 1024


def needed(spec: Spec, host_bytes: int = 0, resources: Mapping[str, Any] | None = None) -> str:
    """A user who gives a figure has sized the builders, so only the weights can then call for more."""
    given = spec.pod_template.resources or Resources()
    builders = 0 if "memory" in given.requests | given.limits else _builders_mebibytes(spec)
    least = _KEEPER_MEBIBYTES + math.ceil(host_bytes / (1 << 20))
    # The builders' share is a guess, and must not push the weights past the limit of a target's pod.
    if limit := (resources or {}).get("limits", {}).get("memory"):
        builders = min(builders, max((int(_amount(limit)) >> 20) - least, 0))
    return f"{least + builders}Mi"


def _builders_mebibytes(spec: Spec) -> int:
    """One for each of the model's ranks on this node, and one for each other component, all at once."""
    engines = [*[spec.engine.name] * max(spec.gpus, 1), *(each.engine for each in spec.components)]
    return sum(_SERVER_MEBIBYTES if each in SERVERS else _BUILDER_MEBIBYTES for each in engines)


def within(request: str, limit: str | int | None) -> str | int:
    """The API server refuses a request above its limit."""
    return request if limit is None else min(request, limit, key=_amount)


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


def cover(container: Container, spec: Spec, host_bytes: int) -> None:
    resources = container["resources"]
    if host_bytes and should_raise(need := needed(spec, host_bytes, resources), resources):
        resources["requests"]["memory"] = need
