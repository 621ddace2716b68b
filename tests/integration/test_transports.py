"""The conformance suite: what holds for every transport."""

import gc
import os
import signal
import subprocess

import pytest
import torch
import xxhash

import weightcache
from tests.support.models import raw_bytes, run_digest, same_tensors
from tests.support.processes import eventually, python
from tests.support.transports import IPC, descriptor_transports, every_transport
from weightcache.protocol import messages as pb


@pytest.fixture
def keeper(serve, assorted_file, transport):
    return serve(assorted_file, transport=transport).ready()


@every_transport
def test_tensors_are_the_checkpoints_and_the_saved_manifest_has_their_digests(keeper, assorted, transport):
    assert len(keeper.children()) == (transport == "ipc")
    cache = weightcache.attach(keeper.folder, timeout=0)  # a ready keeper needs no waiting
    assert same_tensors(cache.tensors, assorted)
    assert cache.manifest.transport == transport
    assert cache.device.type == ("cpu" if transport == "memfd" else "cuda")
    assert all(cache.holds(tensor) for tensor in cache.tensors.values() if tensor.numel())
    assert not cache.holds(cache.tensors["large"].clone())

    saved = pb.Manifest.FromString((keeper.folder / "model.0.manifest").read_bytes())
    assert saved == cache.manifest
    for segment, mapped in zip(saved.segments, cache.segments, strict=True):
        views = sorted((view for view in saved.tensors if all(view.shape)), key=lambda view: view.offset)
        contents = [raw_bytes(mapped[view.offset :][: cache.tensors[view.name].nbytes]) for view in views]
        assert segment.digest == xxhash.xxh3_128(b"".join(map(run_digest, contents))).hexdigest()


@every_transport
def test_one_tensor_keeps_the_mapping_and_the_lease(keeper, assorted):
    def open_memory():
        links = (os.path.realpath(f"/proc/self/fd/{name}") for name in os.listdir("/proc/self/fd"))
        return sum("memfd:weightcache" in link for link in links)

    gc.collect()
    eventually(lambda: open_memory() == 0)
    row = weightcache.attach(keeper.folder).tensors["large"][7]
    gc.collect()
    assert torch.equal(row.cpu(), assorted["large"][7])
    assert keeper.status().leases == 1
    del row
    eventually(lambda: keeper.status().leases == 0 and open_memory() == 0)


@every_transport
def test_two_attachments_in_one_process_are_independent(keeper, assorted):
    first, second = weightcache.attach(keeper.folder), weightcache.attach(keeper.folder)
    del first
    eventually(lambda: keeper.status().leases == 1)
    assert same_tensors(second.tensors, assorted)


@descriptor_transports
def test_weights_outlive_a_killed_keeper_and_the_next_takes_them_back(
    keeper, serve, assorted_file, assorted, transport
):
    survivor = weightcache.attach(keeper.folder)
    generation = survivor.manifest.key.generation
    keeper.stop(signal.SIGKILL)
    assert same_tensors(survivor.tensors, assorted)
    successor = serve(assorted_file, transport=transport).ready()
    eventually(lambda: successor.status().leases == 1)
    assert [each.stage for each in successor.status().stage_times] == ["Starting", "Verifying"]
    del survivor
    eventually(lambda: successor.status().leases == 0)
    cache = weightcache.attach(keeper.folder)
    assert cache.manifest.key.generation == generation
    assert same_tensors(cache.tensors, assorted)


@descriptor_transports
def test_segments_that_fail_their_digest_are_loaded_again(keeper, serve, assorted_file, assorted, transport):
    survivor = weightcache.attach(keeper.folder)
    keeper.stop(signal.SIGKILL)
    saved = keeper.folder / "model.0.manifest"
    saved.write_bytes(saved.read_bytes().replace(survivor.manifest.segments[0].digest.encode(), b"0" * 32))
    successor = serve(assorted_file, transport=transport).ready()
    cache = weightcache.attach(keeper.folder)
    assert cache.manifest.key != survivor.manifest.key
    assert same_tensors(cache.tensors, assorted)
    assert "do not match the manifest's digests" in successor.stop().stdout


@descriptor_transports
def test_a_stray_write_harms_only_the_writer(keeper, assorted):
    writer = """
        import sys, weightcache
        tensor = weightcache.attach(sys.argv[1]).tensors["large"]
        print("attached", flush=True)
        print(tensor.zero_().sum().item())
    """
    done = subprocess.run(python(writer, keeper.folder), capture_output=True, text=True)
    assert done.stdout == "attached\n"
    assert done.returncode != 0
    assert same_tensors(weightcache.attach(keeper.folder).tensors, assorted)


@pytest.mark.parametrize("transport", [IPC])
def test_the_keeper_fails_when_its_exporter_dies(keeper):
    os.kill(keeper.children()[0], signal.SIGKILL)
    done = keeper.finished()
    assert done.returncode == 1
    assert "BuilderFailed: the builder was killed" in done.stderr
