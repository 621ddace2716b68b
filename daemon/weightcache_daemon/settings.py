"""What the user asked for, and what that has become. Both cross to builders as JSON."""

import json
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TypeVar

from weightcache.checkpoint.files import local_path
from weightcache.engines.stored.job import Choices
from weightcache.errors import SettingsError, WeightCacheError
from weightcache.memory import devices
from weightcache.memory.devices.host import HOST_ID
from weightcache.memory.transports import DEVICE_KINDS
from weightcache.protocol import messages as pb
from weightcache.protocol.fingerprint import HUB_SCHEME, STORE_SCHEMES
from weightcache.protocol.manifest import DEFAULT_COMPONENT
from weightcache.protocol.status import Tier
from weightcache.tuning.caches import CacheDir

AUTO = "auto"
# The types that an engine casts weights from and to.
CAST_DTYPES = ("bfloat16", "float16", "float32", "float64")


@dataclass(frozen=True)
class Settings:
    """For one component."""

    model: str
    component: str = DEFAULT_COMPONENT
    # The name that status shows and engines may use, where that is not `model`.
    name: str | None = None
    engine: str = AUTO
    dtype: str = AUTO
    ranks: int = 1
    writable: tuple[str, ...] = ()
    trust_remote_code: bool = False
    device: str = AUTO
    transport: str = AUTO
    # For vLLM's or SGLang's own parser.
    engine_args: tuple[str, ...] = ()
    tier: str = Tier.GPU
    subfolder: str = ""
    variant: str = ""
    # `model` as an absolute path or an hf:// name, once it has been found.
    found_as: str | None = None

    @property
    def origin(self) -> str:
        return self.found_as or self.model

    def pinned(self, source: pb.Source) -> "Settings":
        """ORG/NAME can be a folder or a hub name, and must not turn into the other as folders come and go."""
        if self.found_as or self.model.startswith(STORE_SCHEMES):
            return self
        on_hub = HUB_SCHEME + self.model.removeprefix(HUB_SCHEME)
        return replace(self, found_as=on_hub if source.revisions else str(local_path(self.model)))


@dataclass(frozen=True)
class Config(Choices):
    """Settings with every choice made, by `builder.resolve`. Loads and status read only this."""

    component: str
    # Of the files as they were checked. Every rank must load those very files.
    stamp: str
    transport: str
    engine_args: tuple[str, ...] = ()
    # Its segments are host memory, though `devices` are GPUs.
    on_host: bool = False
    # The rest are for an engine whose own start is the build.
    digest: str = ""
    nodes: int = 1
    node_rank: int = 0
    leader_host: str = ""
    # A folder that the keeper removes afterwards.
    scratch: str = ""

    def memory_of(self, rank: int) -> str:
        """The device that holds a rank's segments."""
        return HOST_ID if self.on_host else self.devices[rank]


class Autotune:
    AUTO = AUTO
    REQUIRED = "required"
    OFF = "off"


@dataclass(frozen=True)
class WarmUp:
    """For the stages after the fill. Apart from Settings, as a change to these needs no load."""

    cache_dir: str
    autotune: str = Autotune.AUTO
    max_tokens: int = 2048
    function: str | None = None
    timeout: float = 1800.0
    seed_from: tuple[str, ...] = ()
    # The largest size that engines run, and the one to measure, in the function's own unit.
    workload: int | None = None
    probe_size: int | None = None
    may_promote: bool = True
    # The most that the weights and an engine may take on each GPU.
    gpu_bytes: int | None = None

    @property
    def size(self) -> int:
        return self.probe_size or self.workload or self.max_tokens

    @property
    def folder(self) -> CacheDir:
        return CacheDir(Path(self.cache_dir))

    def check_tuned(self, verdict: pb.Condition) -> None:
        if self.autotune == Autotune.REQUIRED and not verdict.status:
            raise WeightCacheError(f"autotuning is required: {verdict.message}", reason=verdict.reason)


@dataclass(frozen=True)
class Parking:
    # Whether a component gives way to one that needs its memory.
    takes_turns: bool = False
    idle_seconds: float | None = None


@dataclass(frozen=True)
class NodePlace:
    """This keeper's place among those of a model that spans nodes."""

    nodes: int = 1
    rank: int = 0
    # The status address of the keeper with rank 0.
    leader: str = ""

    @property
    def leader_host(self) -> str:
        return self.leader.rpartition(":")[0].strip("[]")


RecordT = TypeVar("RecordT", Settings, Config, WarmUp)


def to_json(record: Settings | Config | WarmUp) -> str:
    return json.dumps(asdict(record))


def from_json(kind: type[RecordT], text: str) -> RecordT:
    fields = {
        name: tuple(each) if isinstance(each, list) else each for name, each in json.loads(text).items()
    }
    return kind(**fields)  # type: ignore[arg-type]


def check_as_stored(settings: Settings, model: str) -> None:
    """For a model that the safetensors engine is to serve."""
    if settings.dtype != AUTO or settings.ranks > 1:
        raise SettingsError(
            f"{model} is served as stored, by the safetensors engine; drop --dtype and --tensor-parallel"
        )


def choose_transport(device: str, transport: str) -> tuple[str, str]:
    """The kind of device and the transport. Naming either decides the other."""
    if transport == AUTO:
        kind = devices.present_kind() if device == AUTO else device
        return kind, next(name for name, serves in DEVICE_KINDS.items() if serves == kind)
    kind = DEVICE_KINDS[transport]
    if device not in (AUTO, kind):
        raise SettingsError(f"--transport {transport} needs --device {kind}, not {device}; drop one of them")
    return kind, transport
