"""One build, from settings to published segments."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from weightcache import devices, transports
from weightcache.protocol import manifest as manifests
from weightcache.protocol import messages as pb
from weightcache.protocol.framing import close_all
from weightcache.protocol.status import Stage
from weightcache_daemon import engines
from weightcache_daemon.builder import layout
from weightcache_daemon.builder.fill import BLOCK_BYTES, fill
from weightcache_daemon.builder.job import Job, Offer
from weightcache_daemon.builder.verify import objection_to
from weightcache_daemon.settings import Config, resolve

Report = Callable[[pb.BuilderReport], None]


@dataclass(frozen=True)
class Built:
    manifest: pb.Manifest
    handles: tuple[transports.Handle, ...]


def build(job: Job, report: Report) -> Built:
    config = resolve(job.settings, on_download=lambda: report(pb.BuilderReport(stage=Stage.DOWNLOADING)))
    report(pb.BuilderReport(config=config.running()))
    built = _reuse(job.offer, config, report) if job.offer else None
    built = built or _load(job.key, config, report)
    report(pb.BuilderReport(stage=Stage.RELEASING))
    return built


def _reuse(offer: Offer, config: Config, report: Report) -> Built | None:
    report(pb.BuilderReport(stage=Stage.VERIFYING))
    manifest = pb.Manifest.FromString(Path(offer.manifest_path).read_bytes())
    if objection := objection_to(manifest, offer.descriptors, config):
        print(f"Not reusing the weights that an engine still holds: {objection}", flush=True)
        close_all(offer.descriptors)
        return None
    return Built(manifest, tuple(offer.descriptors))


def _load(key: pb.ShardKey, config: Config, report: Report) -> Built:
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
        fingerprint=config.fingerprint(weights.dtype),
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
    return Built(manifest, tuple(allocation.export() for allocation in allocations))
