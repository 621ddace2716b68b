"""One build, from settings to published segments."""

from collections.abc import Callable
from dataclasses import dataclass

from weightcache import devices, transports
from weightcache.protocol import manifest as manifests
from weightcache.protocol import messages as pb
from weightcache.protocol.status import Stage
from weightcache_daemon import engines
from weightcache_daemon.builder import layout
from weightcache_daemon.builder.fill import BLOCK_BYTES, fill
from weightcache_daemon.settings import Settings, resolve


@dataclass(frozen=True)
class Built:
    manifest: pb.Manifest
    handles: tuple[transports.Handle, ...]


def build(settings: Settings, key: pb.ShardKey, report: Callable[[pb.BuilderReport], None]) -> Built:
    config = resolve(settings, on_download=lambda: report(pb.BuilderReport(stage=Stage.DOWNLOADING)))
    report(pb.BuilderReport(config=config.running()))

    report(pb.BuilderReport(stage=Stage.LOADING))
    weights = engines.load(config.engine, config.checkpoint)
    device = devices.find(config.device)
    transport = transports.create(config.transport, device)

    report(pb.BuilderReport(stage=Stage.FILLING))
    segments = layout.plan(weights.extents)
    total = sum(segment.size for segment in segments)

    def on_progress(done: int) -> None:
        report(pb.BuilderReport(progress=pb.Progress(done_bytes=done, total_bytes=total)))

    on_progress(0)
    allocations = [transport.allocate(segment.size) for segment in segments]
    digests = fill(device, segments, [allocation.address for allocation in allocations], on_progress)
    config.checkpoint.check_unchanged()

    manifest = pb.Manifest(
        version=manifests.MANIFEST_VERSION,
        key=key,
        fingerprint=pb.Fingerprint(
            names=config.names,
            revisions=config.revisions,
            files=config.checkpoint.stamps,
            engine=config.engine,
            engine_version=weights.engine_version,
            dtype=weights.dtype,
        ),
        transport=config.transport,
        device=config.device,
        segments=[
            pb.Segment(size=segment.size, digest=digest)
            for segment, digest in zip(segments, digests, strict=True)
        ],
        tensors=layout.tensor_views(segments),
        engine_data=weights.engine_data,
        digest_block_bytes=BLOCK_BYTES,
    )
    manifests.check(manifest)
    handles = tuple(allocation.export() for allocation in allocations)
    report(pb.BuilderReport(stage=Stage.RELEASING))
    return Built(manifest, handles)
