"""Labels, annotations, ports, variables, socket names, condition types, stages and reasons."""

from pathlib import Path

from weightcache.protocol import services, sockets, status
from weightcache_operator import metrics
from weightcache_operator.api import names
from weightcache_operator.decisions.memory import MEMORY_RESERVED


def describe():
    for kind in ("LABEL", "ANNOTATION", "GATE", "ROLE", "PORT"):
        yield from (f"{kind.lower()} {value}" for value in _constants(names, f"_{kind}"))
    yield f"port {metrics.PORT}"
    yield from (f"variable {value}" for value in _constants(sockets, "_VARIABLE"))
    folder = sockets.SocketDir(Path())
    yield from (f"file {at}" for at in (folder.grpc, folder.lease, folder.lock, folder.manifest("model", 0)))
    yield from (f"health service {name}" for name in (services.LIVENESS, services.READINESS))
    yield f"ConditionType {MEMORY_RESERVED}"
    for group in (
        status.ConditionType,
        status.Stage,
        status.Untuned,
        status.Tier,
        status.Placed,
        status.Result,
    ):
        yield from (f"{group.__name__} {value}" for value in _constants(group))


def _constants(holder, ending=""):
    named = (value for name, value in vars(holder).items() if name.isupper() and name.endswith(ending))
    return [value for value in named if isinstance(value, str | int)]
