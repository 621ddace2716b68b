"""One rank's build, in two steps: device memory is taken only once every rank is known to load and fit."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from weightcache.checkpoint.checkpoint import Checkpoint, open_checkpoint
from weightcache.checkpoint.files import CONFIG_FILE, select
from weightcache.engines import registry
from weightcache.engines.registry import SERVERS
from weightcache.engines.stored.job import Job, Weights
from weightcache.errors import DeviceError, InvalidModelError
from weightcache.memory import devices, transports
from weightcache.memory.devices import usage
from weightcache.protocol import manifest as manifests
from weightcache.protocol import messages as pb
from weightcache.protocol.fingerprint import UNSHARDED, Traits
from weightcache_daemon.builder import fill as filling
from weightcache_daemon.builder import layout
from weightcache_daemon.settings import Config


@dataclass(frozen=True)
class LoadedShard:
    config: Config
    key: pb.ShardKey
    checkpoint: Checkpoint
    weights: Weights
    segments: list[layout.SegmentLayout]

    @property
    def device_id(self) -> str:
        return self.config.devices[self.key.rank]

    @property
    def memory_id(self) -> str:
        return self.config.memory_of(self.key.rank)

    def demand(self) -> pb.Demand:
        return pb.Demand(
            needed_bytes=sum(segment.size for segment in self.segments),
            capacity_bytes=devices.facts(self.memory_id).capacity_bytes,
        )


def checkpoint_of(config: Config) -> Checkpoint:
    files = select(Path(config.path), config.engine in SERVERS, config.variant)
    if files.stamp != config.stamp:
        raise InvalidModelError(f"{config.path} changed while it was read; try again")
    return open_checkpoint(files)


def load(config: Config, key: pb.ShardKey, rendezvous: str) -> LoadedShard:
    checkpoint = checkpoint_of(config)
    weights = registry.load(Job(config, checkpoint, key.rank, rendezvous))
    return LoadedShard(config, key, checkpoint, weights, layout.plan(weights.extents))


def fill(loaded: LoadedShard, on_progress: Callable[[int], None]) -> tuple[pb.ManifestReply, list[int]]:
    """The shard and its descriptors. The keeper adds the source to its fingerprint."""
    config, segments = loaded.config, loaded.segments
    device, transport_name = devices.find(loaded.memory_id), "memfd" if config.on_host else config.transport
    transport = transports.create(transport_name, device)
    try:
        allocations = [transport.allocate(segment.size) for segment in segments]
    except DeviceError as error:
        causes = [str(error), *usage.describe(devices.gpu_ids([device.id]))]
        raise DeviceError(
            f"cannot allocate for {config.path}: {'; '.join(causes)}", reason=error.reason
        ) from None
    found = filling.fill(device, segments, [allocation.address for allocation in allocations], on_progress)
    said, digest = loaded.weights.traits.encode(), loaded.checkpoint.digest(found)
    manifest = pb.Manifest(
        version=manifests.MANIFEST_VERSION,
        key=loaded.key,
        fingerprint=pb.Fingerprint(
            traits=traits_of(config, loaded.checkpoint, loaded.key.rank, said, digest)
        ),
        transport=transport_name,
        device=device.id,
        runs_on=loaded.device_id if config.on_host else "",
        segments=[
            pb.Segment(
                size=each.size,
                digest=filling.segment_digest(found[at.span] for _, at in each.extents if at.span.size),
            )
            for each in segments
        ],
        tensors=layout.tensor_views(segments),
        engine_data=loaded.weights.engine_data,
    )
    manifests.check(manifest)
    handles = [allocation.export() for allocation in allocations]
    published = pb.ManifestReply(
        manifest=manifest, ipc_handles=[at for at in handles if isinstance(at, bytes)]
    )
    return published, [handle for handle in handles if isinstance(handle, int)]


def traits_of(
    config: Config, checkpoint: Checkpoint, rank: int, said: Mapping[str, str], digest: str
) -> dict[str, str]:
    """The checkpoint and the settings say most of it. The engine adds to that, or knows better."""
    settings = checkpoint.files.json(CONFIG_FILE)
    quantization = (settings or {}).get("quantization_config")
    quantization = quantization if isinstance(quantization, dict) else None
    named = (settings or {}).get("architectures")
    general = replace(
        UNSHARDED,
        engine=config.engine,
        architecture=named[0] if named and isinstance(named, list) else None,
        config=settings,
        dtype=config.dtype,
        quantization=quantization.get("quant_method") if quantization else None,
        quantization_config=quantization,
        tensor_parallel_size=len(config.devices),
        tensor_parallel_rank=rank,
    )
    measured = Traits(digest=digest, gpu_architecture=devices.facts(config.devices[rank]).architecture)
    return general.encode() | dict(said) | measured.encode()
