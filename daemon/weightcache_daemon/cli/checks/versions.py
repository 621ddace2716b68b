"""Whether the software here goes with the keeper's."""

from weightcache.engines.registry import PACKAGES, shares_across_releases
from weightcache.errors import ProtocolError
from weightcache.protocol import messages as pb
from weightcache.protocol.fingerprint import Traits
from weightcache_daemon.cli.checks.findings import Check, FaultError, Finding, Grade, here
from weightcache_daemon.software import VERSION, installed


def release(status: pb.Status) -> Finding:
    if VERSION and status.version == VERSION:
        return Finding(Check.VERSION, Grade.OK, f"weightcache {VERSION} on both sides")
    ours, theirs = (each or "of an unknown release" for each in (VERSION, status.version))
    detail = f"this is weightcache {ours}, and the keeper {theirs}"
    return Finding(Check.VERSION, Grade.WARNING, detail, _one_release())


def incompatible(error: ProtocolError) -> FaultError:
    return FaultError(Check.VERSION, str(error).partition("; ")[0], _one_release())


def engine(manifest: pb.Manifest) -> Finding | None:
    traits = Traits.of(manifest.fingerprint)
    name, theirs = PACKAGES.get(traits.engine or ""), traits.engine_version
    if not (name and theirs):
        return None
    ours, made = installed(name), f"{name} {theirs} loaded {manifest.key.component}"
    if not ours:
        return Finding(Check.VERSION, Grade.SKIPPED, f"{made}, and it is not installed here")
    # A distribution's version can have a label for its build that the module's lacks.
    if ours.partition("+")[0] == theirs.partition("+")[0]:
        return Finding(Check.VERSION, Grade.OK, f"{name} {ours} on both sides")
    remedy = here(
        machine=f"install {name}=={theirs} here, or run `weightcache serve` in this environment",
        pod="name this pod's image as the WeightCache's engine.image",
    )
    if shares_across_releases(name, manifest.transport):
        return Finding(
            Check.VERSION, Grade.WARNING, f"{made}, so {name} {ours} here must read it too", remedy
        )
    return Finding(Check.VERSION, Grade.FAILED, f"{made}, so {name} {ours} here would miss", remedy)


def _one_release() -> str:
    return here(
        machine="install one release on both sides, and restart the keeper and the engines",
        pod="restart whichever is older, this pod or the daemon pod, and remove any weightcache that "
        "the image has of its own",
    )
