"""A decision is a list of named checks. The first that finds something gives the answer."""

from collections.abc import Callable, Iterable
from typing import ParamSpec, TypeVar

Facts = ParamSpec("Facts")
Finding = TypeVar("Finding")


def first_finding(
    checks: Iterable[Callable[Facts, Finding | None]], *facts: Facts.args, **named: Facts.kwargs
) -> Finding | None:
    return next(filter(None, (check(*facts, **named) for check in checks)), None)
