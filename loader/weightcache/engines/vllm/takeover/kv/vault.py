"""Descriptors that the API server holds for its cores, so that the memory behind them outlives each core."""

from __future__ import annotations

import os
import shutil
import tempfile
import threading
from collections.abc import Sequence
from contextlib import suppress
from io import FileIO
from multiprocessing.connection import Client, Connection, Listener
from multiprocessing.reduction import recv_handle, send_handle
from multiprocessing.util import Finalize
from typing import Any

from weightcache.engines.vllm.hooks import hook

VARIABLE = "WEIGHTCACHE_VLLM_VAULT"
Deposit = tuple[Any, Sequence[FileIO]]


class Vault:
    def __init__(self) -> None:
        """Processes that start from now on know the way here. The folder keeps other users out."""
        folder = tempfile.mkdtemp(prefix="", dir=hook("environment").VLLM_RPC_BASE_PATH)
        self._deposits: dict[str, Deposit] = {}
        os.environ[VARIABLE] = f"{folder}/vault"
        # At the exit, after the listener has removed its socket.
        Finalize(None, shutil.rmtree, [folder], exitpriority=-1)

    def open(self) -> None:
        listener = Listener(os.environ[VARIABLE])
        threading.Thread(target=self._serve, args=[listener], name="weightcache-vault", daemon=True).start()

    def empty(self) -> None:
        """The memory is free once no core maps it."""
        for name in list(self._deposits):
            self._drop(name)

    def _drop(self, name: str) -> None:
        for file in self._deposits.pop(name, (None, ()))[1]:
            file.close()

    def _serve(self, listener: Listener) -> None:
        while True:
            with suppress(EOFError, OSError), listener.accept() as line:
                name, is_put = line.recv()
                if is_put:
                    deposit = _receive(line)
                    self._drop(name)
                    self._deposits[name] = deposit
                    line.send(None)
                else:
                    _send(line, *self._deposits.get(name, (None, ())))


def put(name: str, value: Any, files: Sequence[FileIO]) -> None:
    with Client(os.environ[VARIABLE]) as line:
        line.send((name, True))
        _send(line, value, files)
        line.recv()


def get(name: str) -> Deposit:
    """Its value is None if nothing was put."""
    with Client(os.environ[VARIABLE]) as line:
        line.send((name, False))
        return _receive(line)


def _send(line: Connection, value: Any, files: Sequence[FileIO]) -> None:
    line.send((value, len(files)))
    for file in files:
        send_handle(line, file.fileno(), None)


def _receive(line: Connection) -> Deposit:
    value, count = line.recv()
    return value, [FileIO(recv_handle(line)) for _ in range(count)]
