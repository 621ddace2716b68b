"""Runs a real keeper and a real loader on tiny models, and keeps what they write and say."""

import hmac
import json
import os
import shutil
import socket
import tempfile
from contextlib import closing
from pathlib import Path
from unittest import mock

import grpc
import torch
import transformers
from safetensors.torch import load, save_file

import weightcache
from tests.compatibility import wire
from tests.compatibility.samples import plain
from tests.compatibility.stored import HERE, SEED_TOKEN, Release, start_keeper
from tests.support.processes import free_address
from tests.support.tuning import save_layers
from weightcache import caches
from weightcache.protocol import messages as pb
from weightcache.protocol.services import CHANNEL_OPTIONS, GET_TABLE

_CPU = ["--transport=memfd", f"--cache-dir={HERE}/caches"]
_TUNED = [f"{HERE}/inputs/layers.safetensors", "--engine=safetensors", "--writable=steps", *_CPU]
_TUNED += ["--autotune=required", "--max-tokens=4", f"--warmup={HERE}/inputs/warm_up.py:warm"]
_LLAMA = [f"{HERE}/inputs/llama", "--engine=transformers", "--autotune=off", *_CPU]


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else f"{json.dumps(content, indent=1)}\n".encode())


def record_keepers(out):
    with tempfile.TemporaryDirectory(prefix="wc") as scratch:
        work = Path(scratch)
        _make_inputs(work / "inputs")
        shutil.copytree(work / "inputs", out / "inputs")
        write(out / "serve.json", _TUNED)
        address = free_address()
        with start_keeper(_TUNED, work, work / "sockets", "--status-address", address) as keeper:
            keeper.ready()
            shutil.copytree(work / "caches/tables", out / "caches/tables")
            write(out / "sockets/model.0.manifest", (work / "sockets/model.0.manifest").read_bytes())
            write(out / "wire/status.bin", keeper.status().SerializeToString())
            _record_grant(keeper.folder, out, "layers")
            _record_seeding(address, out)
        with start_keeper(_LLAMA, work, work / "sockets") as keeper:
            _record_grant(keeper.ready().folder, out, "llama")
        _record_hand_back(work / "sockets", out)
        write(out / "compile-caches.json", compile_caches(work / "caches"))
    write(out / "manifest.json", plain(Release(out).manifest("model")))


def compile_caches(folder):
    """Where each compiler is sent. The key in the path is of this machine's software."""
    (folder / "compiled").mkdir(parents=True, exist_ok=True)
    with mock.patch.dict(os.environ, clear=True):
        caches.point_at(caches.CacheDir(folder))
        paths = {name: os.path.relpath(path, folder) for name, path in os.environ.items()}
    return {name: path.replace(caches.software_key(), "SOFTWARE") for name, path in paths.items()}


def _make_inputs(folder):
    folder.mkdir()
    shutil.copy(Path(__file__).with_name("inputs") / "warm_up.py", folder)
    # The writable tensor is no layer's: whether a copy in host memory is aligned for tuning is chance.
    layers = save_layers(folder / "layers.safetensors", (16, 8), (8, 16))
    save_file(load(layers.read_bytes()) | {"steps": torch.arange(3)}, layers)
    torch.manual_seed(0)
    sizes = dict(
        vocab_size=16, hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2
    )
    config = transformers.LlamaConfig(**sizes, tie_word_embeddings=True)
    transformers.LlamaForCausalLM(config).save_pretrained(folder / "llama")


def _record_grant(sockets, out, name):
    """The loader's greeting, and then the keeper's answer to those bytes."""
    heard = []

    def refuse(connection):
        heard.append(wire.receive(connection)[0])
        wire.send(connection, wire.framed(pb.LeaseFrame(version=1, refusal=pb.Failure(reason="Recorded"))))

    with tempfile.TemporaryDirectory(prefix="wc") as folder, wire.listening(Path(folder), refuse):
        try:
            weightcache.attach(folder, timeout=60)
        except weightcache.UnavailableError:
            write(out / "wire/acquire.frame", heard[0])
    with wire.connected(sockets) as connection:
        wire.send(connection, heard[0])
        grant, (descriptor,) = wire.receive(connection)
    write(out / f"wire/{name}.grant.frame", grant)
    write(out / f"wire/{name}.segment", os.pread(descriptor, os.fstat(descriptor).st_size, 0))
    os.close(descriptor)


def _record_seeding(address, out):
    tuning = Release(out).manifest("model").preparation.tuning
    request = pb.TableRequest(environment=tuning.environment, table=tuning.tables[0], nonce=bytes(range(16)))
    facts = json.dumps(
        ["request", request.nonce.hex(), request.table, dict(request.environment)], sort_keys=True
    )
    request.proof = hmac.digest(SEED_TOKEN.encode(), facts.encode(), "sha256")  # or the keeper refuses
    with grpc.insecure_channel(address, CHANNEL_OPTIONS) as channel:
        reply = GET_TABLE.on(channel)(request, timeout=60)
    write(out / "wire/table-request.bin", request.SerializeToString())
    write(out / "wire/table-reply.bin", reply.SerializeToString())


def _record_hand_back(sockets, out):
    """What a loader says to the successor of the keeper that it attached to."""
    release = Release(out)
    (sockets / "lease.sock").unlink()
    with (
        wire.replaying(
            sockets, release.bytes("wire/layers.grant.frame"), release.bytes("wire/layers.segment")
        ),
        mock.patch.dict(os.environ, WEIGHTCACHE_CACHE_DIR="off"),
    ):
        cache = weightcache.attach(sockets)
    with closing(socket.socket(socket.AF_UNIX)) as listener:
        listener.bind(str(sockets / "lease.sock"))
        listener.listen()
        with listener.accept()[0] as connection:
            write(out / "wire/resume.frame", wire.receive(connection)[0])
            wire.send(connection, wire.framed(pb.LeaseFrame(version=1, recall=True)))
            offer, (descriptor,) = wire.receive(connection)
            write(out / "wire/offer.frame", offer)
            os.close(descriptor)
            del cache  # only now, as that ends the lease
