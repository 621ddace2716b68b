"""Timed steps. Each runs in a new process, with its imports done and a CUDA context made."""

import importlib
import pickle
import time
from multiprocessing.connection import Client, Listener
from multiprocessing.reduction import ForkingPickler

import torch
import torch.multiprocessing  # teaches ForkingPickler to send CUDA tensors as IPC handles
from safetensors.torch import load_file

import weightcache


def import_ahead():
    """What a first attach would import, as imports are not what is timed."""
    for transport in ("ipc", "vmm"):
        importlib.import_module(f"weightcache.memory.transports.{transport}")
    importlib.import_module("weightcache.client.frozen")


def timed(step):
    torch.zeros(1, device="cuda").cpu()
    start = time.perf_counter()
    result = step()
    torch.cuda.synchronize()
    return time.perf_counter() - start, result


def checksums(tensors):
    """Reads every tensor, so that both sides are shown to have got the same weights."""
    sums = torch.stack([tensor.view(torch.int16).sum() for tensor in tensors.values()])
    return dict(zip(tensors, sums.tolist(), strict=True))


def checked(step):
    seconds, tensors = timed(step)
    return seconds, checksums(tensors)


def _load_files(model):
    files = sorted(model.glob("*.safetensors"))
    return {name: tensor for file in files for name, tensor in load_file(file, device="cuda").items()}


def load_files(model):
    return checked(lambda: _load_files(model))


def attach(socket_dir):
    return checked(lambda: weightcache.attach(socket_dir).tensors)


def torch_import(address):
    def receive():
        with Client(address) as connection:
            return pickle.loads(connection.recv_bytes())

    return checked(receive)


def torch_export(model, address, count):
    """The peer's daemon. Its handles are made ahead, so an importer waits for none of that."""
    tensors = _load_files(model)
    replies = [bytes(ForkingPickler.dumps(tensors)) for _ in range(count)]
    with Listener(address) as listener:
        for reply in replies:
            with listener.accept() as connection:
                connection.send_bytes(reply)
        listener.accept()  # holds the memory until it is killed
