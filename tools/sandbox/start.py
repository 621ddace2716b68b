"""Starts whichever kind of cluster this machine can run."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from tools.sandbox import CannotRunError, kind, local, programs
from tools.sandbox.cluster import Cluster
from tools.sandbox.images import Image

_STARTERS = {"kind": kind.start, "local": local.start}


@contextmanager
def throwaway_cluster(images: Sequence[Image], which: str = "auto") -> Iterator[Cluster]:
    """Raises CannotRunError with the reason for each kind."""
    reasons = []
    with ExitStack() as stack:
        for name in _STARTERS if which == "auto" else [which]:
            try:
                cluster = stack.enter_context(_STARTERS[name](images))
                for program in ("kubectl", "helm"):
                    programs.find(program)
            except CannotRunError as error:
                stack.close()
                reasons.append(f"no {name} cluster: {error}")
            else:
                try:
                    yield cluster
                except Exception:
                    print(cluster.describe_trouble(), file=sys.stderr)  # it is about to be gone
                    raise
                return
    raise CannotRunError("; ".join(reasons))
