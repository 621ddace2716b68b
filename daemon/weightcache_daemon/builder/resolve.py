"""The one place where settings become what runs. It takes no device memory.

It runs in a builder, so that the keeper never imports the hub client, an engine or CUDA.
"""

import hashlib
import json
import os
from collections.abc import Callable
from dataclasses import fields, replace
from importlib.util import find_spec
from pathlib import Path

from weightcache.engines import registry
from weightcache.engines.custom import functions
from weightcache.engines.registry import SERVERS
from weightcache.errors import InvalidModelError, SettingsError
from weightcache.memory import devices
from weightcache.protocol import messages as pb
from weightcache.protocol.fingerprint import Traits
from weightcache.protocol.status import Tier
from weightcache_daemon.builder.sources.examine import examine
from weightcache_daemon.settings import AUTO, Config, Settings, check_as_stored, choose_transport, to_json
from weightcache_daemon.software import installed


def resolve(
    settings: Settings,
    resident: pb.ManifestReply | None,
    with_digest: bool,
    caches: Path,
    tell: Callable[..., None],
) -> pb.Plan:
    """With `resident`, also finds out whether a load would change anything.

    `tell` takes a `stage`, a `progress` or a `note` for the keeper.
    """
    kind, transport = choose_transport(settings.device, settings.transport)
    device_ids = devices.choose(kind, settings.ranks)
    engine = settings.engine
    checkpoint, source = examine(settings, caches, tell, engine in SERVERS)
    files, path = checkpoint.files, os.fsdecode(source.path)
    if engine in SERVERS:
        _check_startable(engine, path, device_ids)
    engine = registry.default_for(files, settings.trust_remote_code) if engine == AUTO else engine
    if engine == registry.AS_STORED:
        check_as_stored(settings, path)
    source.recipe = recipe(settings)
    may_be_same = resident and _outline(resident.manifest.fingerprint.source) == _outline(source)
    digest = checkpoint.digest() if may_be_same or with_digest else ""
    unchanged = bool(resident and may_be_same and Traits.of(resident.manifest.fingerprint).digest == digest)
    config = Config(
        component=settings.component,
        path=path,
        stamp=files.stamp,
        engine=engine,
        dtype=None if settings.dtype == AUTO else settings.dtype,
        writable=settings.writable,
        trust_remote_code=settings.trust_remote_code,
        transport=transport,
        devices=device_ids,
        engine_args=settings.engine_args,
        on_host=settings.tier != Tier.GPU and kind != "cpu",
        variant=settings.variant,
        digest=digest,
    )
    checkpoint.check_unchanged()
    return pb.Plan(config=to_json(config), source=source, unchanged=unchanged)


def recipe(settings: Settings) -> str:
    """A digest of all but the checkpoint that decides the tensors. Imports no engine."""
    settings = replace(settings, found_as=None)
    # Without the defaults, so that a release with one more setting still takes these weights back.
    chosen = {
        at.name: value for at in fields(settings) if (value := getattr(settings, at.name)) != at.default
    }
    parts = [json.dumps(chosen, sort_keys=True), *choose_transport(settings.device, settings.transport)]
    parts += map(installed, registry.distributions_of(settings.engine))
    if settings.engine not in registry.NAMES:
        parts.append(functions.code_digest(settings.engine))
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()[:32]


def _check_startable(engine: str, path: str, device_ids: tuple[str, ...]) -> None:
    if not find_spec(engine):
        raise SettingsError(f"the {engine} engine needs the package {engine}; use the engine's own image")
    if not os.path.isdir(path):
        raise InvalidModelError(f"{engine} loads a folder with a config, not the file {path}; give that")
    if 0 < (gpus := len(devices.gpu_ids(device_ids))) < len(device_ids):
        raise SettingsError(
            f"the parallel sizes need {len(device_ids)} GPUs on this node, and it has {gpus}; lower them"
        )


def _outline(source: pb.Source) -> tuple[str, str, int]:
    return source.recipe, source.companions, source.stored_bytes
