"""What the user asked for, and the one place where that becomes what runs."""

from collections.abc import Callable
from dataclasses import dataclass

from weightcache import devices
from weightcache.errors import SettingsError
from weightcache.protocol import messages as pb
from weightcache.transports import DEVICE_KINDS
from weightcache_daemon import engines
from weightcache_daemon.sources.checkpoint import Checkpoint, read_checkpoint
from weightcache_daemon.sources.locate import locate

AUTO = "auto"


@dataclass(frozen=True)
class Settings:
    model: str
    # The name that status shows and engines may use, where that is not `model`.
    name: str | None = None
    engine: str = AUTO
    device: str = AUTO
    transport: str = AUTO


@dataclass(frozen=True)
class Config:
    """Settings with every choice made. Builders, the fingerprint and status read only this."""

    # The first is the one to show.
    names: tuple[str, ...]
    # For a hub model: the revision asked for, then its commit.
    revisions: tuple[str, ...]
    checkpoint: Checkpoint
    engine: str
    device: str
    transport: str

    def running(self) -> pb.RunningConfig:
        return pb.RunningConfig(
            model=self.names[0],
            revision=self.revisions[-1] if self.revisions else "",
            engine=self.engine,
            transport=self.transport,
            gpus=devices.gpu_ids(self.device),
        )

    def fingerprint(self, dtype: str) -> pb.Fingerprint:
        """`dtype` follows from the rest, but only a load tells it."""
        return pb.Fingerprint(
            names=self.names,
            revisions=self.revisions,
            files=self.checkpoint.stamps,
            engine=self.engine,
            engine_version=engines.version(self.engine),
            dtype=dtype,
        )


def resolve(settings: Settings, on_download: Callable[[], None]) -> Config:
    """Runs in the builder, so that the keeper never imports the hub client, an engine or CUDA."""
    kind, transport = choose_transport(settings.device, settings.transport)
    device = devices.choose(kind)
    source = locate(settings.model, on_download)
    checkpoint = read_checkpoint(source.path)
    return Config(
        names=tuple(dict.fromkeys(filter(None, [settings.name, *source.names]))),
        revisions=source.revisions,
        checkpoint=checkpoint,
        engine=engines.default_for(checkpoint) if settings.engine == AUTO else settings.engine,
        device=device,
        transport=transport,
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
