"""Checks resident memory: against its manifest's digests, and against a fresh load."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from weightcache.checkpoint.files import local_path
from weightcache.errors import ProtocolError, WeightCacheError
from weightcache.memory import devices, digests, transports
from weightcache.memory.digests import Span
from weightcache.protocol import manifest as manifests
from weightcache.protocol import messages as pb
from weightcache.protocol.fingerprint import STORE_SCHEMES, Traits
from weightcache.protocol.status import printable
from weightcache_daemon.builder import memory_digests
from weightcache_daemon.builder.build import LoadedShard
from weightcache_daemon.builder.fill import segment_digest
from weightcache_daemon.builder.resolve import recipe
from weightcache_daemon.settings import Settings

_MAX_NAMED = 50  # differences, each of up to _MAX_PHRASE characters, must fit in a lease frame
_MAX_PHRASE = 300
# Gives the digests of stretches of a shard, each as its segment, offset and size.
DigestStretches = Callable[[Sequence[tuple[int, int, int]]], list[bytes]]


def objection_to(shard: pb.ManifestReply, descriptors: Sequence[int], settings: Settings) -> str | None:
    """None only if these settings made this memory, and it is intact. Needs none of the model's files."""
    source, path = shard.manifest.fingerprint.source, local_path(settings.model)
    is_local = not settings.model.startswith(STORE_SCHEMES) and (os.path.exists(path) or not source.revisions)
    if source.recipe != recipe(settings) or (is_local and printable(str(path)) not in source.names):
        return "the settings or the engine have changed"
    try:
        return None if is_intact(shard, descriptors) else "their bytes do not match the manifest's digests"
    except WeightCacheError as error:
        return printable(str(error))


def is_intact(shard: pb.ManifestReply, descriptors: Sequence[int]) -> bool:
    with _digester(shard, descriptors) as digest:
        return _is_intact(shard.manifest, digest)


def add_digests(shard: pb.ManifestReply, descriptors: Sequence[int]) -> None:
    with _digester(shard, descriptors) as digester:
        for segment, digest in zip(
            shard.manifest.segments, _segment_digests(shard.manifest, digester), strict=True
        ):
            segment.digest = digest


def check(shard: pb.ManifestReply, descriptors: Sequence[int], digest: str) -> pb.Outcome:
    """For a shard whose fresh load would need the GPU. `digest` is of the checkpoint as it is now."""
    manifest, damaged = shard.manifest, not is_intact(shard, descriptors)
    found = ["the memory no longer matches its digests"] * damaged
    found += ["the checkpoint has other bytes than were loaded"] * (
        Traits.of(manifest.fingerprint).digest != digest
    )
    count = len(manifest.tensors)
    return pb.Outcome(
        key=manifest.key,
        tensors=count,
        differing=len(found),
        differences=found,
        damaged=damaged,
        by_digests=True,
    )


def compare(fresh: LoadedShard, shard: pb.ManifestReply, descriptors: Sequence[int]) -> pb.Outcome:
    manifest = shard.manifest
    loaded = [(view, extent.span) for extent in fresh.weights.extents for view in extent.views]
    spans = [
        Span(
            span.reader, span.offset + view.offset, manifests.span_bytes(view.dtype, view.shape, view.strides)
        )
        for view, span in loaded
    ]
    expected = {
        view.name: (_form(view.dtype, view.shape, view.strides), digest)
        for (view, _), digest in zip(loaded, digests.of_spans(spans), strict=True)
    }
    fresh.checkpoint.check_unchanged()
    with _digester(shard, descriptors) as digester:
        found = digester(
            [(view.segment, view.offset, manifests.view_bytes(view)) for view in manifest.tensors]
        )
        resident = {
            view.name: (_form(view.dtype, view.shape, view.strides), digest)
            for view, digest in zip(manifest.tensors, found, strict=True)
        }
        names = sorted(expected.keys() | resident.keys())
        differing = [name for name in names if expected.get(name) != resident.get(name)]
        return pb.Outcome(
            key=manifest.key,
            tensors=len(names),
            differing=len(differing),
            differences=[
                f"{name}: {_difference(resident.get(name), expected.get(name))}"[:_MAX_PHRASE]
                for name in differing[:_MAX_NAMED]
            ],
            damaged=bool(differing) and not _is_intact(manifest, digester),
        )


def _form(dtype: str, shape: Sequence[int], strides: Sequence[int]) -> str:
    return f"{dtype} {list(shape)} with strides {list(strides)}"


def _difference(resident: tuple[str, bytes] | None, fresh: tuple[str, bytes] | None) -> str:
    if resident is None or fresh is None:
        return "only in the fresh load" if resident is None else "only resident"
    return "other bytes" if resident[0] == fresh[0] else f"resident as {resident[0]}, loaded as {fresh[0]}"


def _is_intact(manifest: pb.Manifest, digester: DigestStretches) -> bool:
    return [segment.digest for segment in manifest.segments] == _segment_digests(manifest, digester)


def _segment_digests(manifest: pb.Manifest, digester: DigestStretches) -> list[str]:
    runs = manifests.runs_by_segment(manifest.tensors)
    return [
        segment_digest(digester([(index, at.start, at.size) for at in runs.get(index, ()) if at.size]))
        for index in range(len(manifest.segments))
    ]


@contextmanager
def _digester(shard: pb.ManifestReply, descriptors: Sequence[int]) -> Iterator[DigestStretches]:
    manifest = shard.manifest
    manifests.check(manifest)
    handles: Sequence[transports.Handle] = descriptors or shard.ipc_handles
    if len(handles) != len(manifest.segments):
        raise ProtocolError(f"there are {len(handles)} handles for {len(manifest.segments)} segments")
    device = devices.find(manifest.device)
    transport = transports.create(manifest.transport, device)
    with ExitStack() as stack:
        bases = []
        for handle, segment in zip(handles, manifest.segments, strict=True):
            mapping = transport.map(handle, segment.size)
            stack.callback(mapping.close)
            bases.append(mapping.address)
        own = device.digester(manifests.resident_bytes(manifest))

        def digest(stretches: Sequence[tuple[int, int, int]]) -> list[bytes]:
            runs = [devices.Place(bases[segment] + offset, size) for segment, offset, size in stretches]
            return memory_digests.digest(device, own, runs)

        yield digest
