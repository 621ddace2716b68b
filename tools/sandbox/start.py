"""Starts whichever kind of cluster this machine can run."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial

from tools.sandbox import CannotRunError, kind, local, programs
from tools.sandbox.cluster import Cluster
from tools.sandbox.images import Image

_STARTERS: dict[str, Callable[[Sequence[Image]], AbstractContextManager[Cluster]]] = {
    "kind": kind.start,
    "local": local.start,
    "local-with-image-volumes": partial(local.start, image_volumes=True),
    "local-with-mixed-runtimes": partial(local.start, image_volumes=True, old_node=2),
    "local-ipv6": partial(local.start, ipv6=True),
    "local-with-no-limits": partial(local.start, limits=False),
}


@contextmanager
def throwaway_cluster(images: Sequence[Image], which: str = "auto") -> Iterator[Cluster]:
    """Raises CannotRunError with the reason for each kind."""
    reasons = []
    with ExitStack() as stack:
        for name in ("kind", "local") if which == "auto" else [which]:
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
