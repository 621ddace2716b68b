"""The one place where settings become a daemon's arguments. It runs in a worker, as it asks the driver."""

import os
from collections.abc import Callable
from dataclasses import replace
from importlib import metadata

from weightcache import devices
from weightcache.checkpoints.files import CONFIG_FILE, Files
from weightcache.errors import SettingsError
from weightcache.protocol import messages as pb
from weightcache.protocol.command_lines import matching
from weightcache.protocol.command_lines.dialects import MODEL, NATIVE, TRUST
from weightcache.protocol.command_lines.options import ON, Options
from weightcache_daemon.native.base import release
from weightcache_daemon.native.engines import ENGINES
from weightcache_daemon.settings import Settings, Span
from weightcache_daemon.sources.examine import examine

_PLACING = (MODEL, "--revision", "--nnodes", "--node-rank", "--config")


def plan(settings: Settings, span: Span, enter: Callable[[str], None]) -> pb.Launch:
    options = arguments_of(settings)
    version = _version(settings.engine)
    launch = pb.Launch(
        engine=settings.engine,
        version=version,
        transport=_transport(settings, version),
        arguments=options.words,
        gpus=_gpus(options.ranks_on_each(span.nodes)),
        nodes=span.nodes,
        node_rank=span.rank,
    )
    with_code = options.get(TRUST) == ON
    checkpoint, source = examine(replace(settings, trust_remote_code=with_code), enter, every_file=True)
    if not os.path.isdir(source.path):
        raise SettingsError(
            f"{settings.engine} loads a folder with a {CONFIG_FILE}, not the file {settings.model}"
        )
    launch.source.CopyFrom(source)
    launch.digest = checkpoint.digest()
    launch.dtype = _own_dtype(checkpoint.files)
    launch.untuned.CopyFrom(ENGINES[settings.engine].UNTUNED)
    return launch


def arguments_of(settings: Settings) -> Options:
    """Raises for any that the daemon could not serve."""
    options = Options.parse(NATIVE[settings.engine], settings.engine_args)
    for option in options.given:
        if option.flag in _PLACING or option.flag.startswith(ENGINES[settings.engine].OWN_FLAGS):
            raise SettingsError(f"the keeper chooses {option.flag} itself; remove {option.words[0]}")
    if settings.writable:
        raise SettingsError(f"{settings.engine}'s daemon has no private copies; remove --writable")
    options = options.completed(settings.ranks, settings.dtype, settings.trust_remote_code)
    if problem := next(matching.unsupported(options), None):
        raise SettingsError(problem)
    return options


def _version(name: str) -> str:
    try:
        version = metadata.version(name)
    except metadata.PackageNotFoundError:
        raise SettingsError(
            f"the {name} engine needs the package {name}; use the engine's own image"
        ) from None
    if release(version) < (oldest := ENGINES[name].OLDEST):
        raise SettingsError(f"{name} {version} is too old; use {'.'.join(map(str, oldest))} or newer")
    return version


def _transport(settings: Settings, version: str) -> str:
    if settings.device == "cpu" or settings.transport == "memfd":
        raise SettingsError(f"{settings.engine}'s daemon needs a GPU; drop --device and --transport")
    has_descriptors = release(version) >= ENGINES[settings.engine].DESCRIPTORS
    if settings.transport == "vmm" and not has_descriptors:
        raise SettingsError(
            f"{settings.engine} {version} has no descriptor transport; use ipc, or upgrade it"
        )
    return "vmm" if has_descriptors and settings.transport != "ipc" else "ipc"


def _gpus(count: int) -> list[str]:
    gpus = devices.gpu_ids(devices.choose("cuda", count))
    if len(gpus) < count:
        raise SettingsError(
            f"the parallel sizes need {count} GPUs on this node, and it has {len(gpus)}; lower them"
        )
    return gpus


def _own_dtype(files: Files) -> str:
    """Each engine has its own way with float32, and with a config that names none."""
    config = files.json(CONFIG_FILE) or {}
    stored = config.get("dtype") or config.get("torch_dtype")
    return str(stored) if stored in ("bfloat16", "float16") and "quantization_config" not in config else ""
