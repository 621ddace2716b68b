"""Where things are in a keeper's socket folder."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from weightcache.errors import SettingsError

SOCKET_DIR_VARIABLE = "WEIGHTCACHE_SOCKET_DIR"
TIMEOUT_VARIABLE = "WEIGHTCACHE_TIMEOUT"
LOSS_VARIABLE = "WEIGHTCACHE_ON_LOSS"
DOWNLOAD_DIR_VARIABLE = "WEIGHTCACHE_DOWNLOAD_DIR"
# Of a folder in the shared caches, with the config and the tokenizer of a model from a store.
STORE_COPY_PREFIX = "model-"
CACHE_DIR_VARIABLE = "WEIGHTCACHE_CACHE_DIR"
SEED_FROM_VARIABLE = "WEIGHTCACHE_SEED_FROM"
FALLBACK_VARIABLE = "WEIGHTCACHE_FALLBACK"
FAILURE_FILE_VARIABLE = "WEIGHTCACHE_FAILURE_FILE"
STARTED_PORT_VARIABLE = "WEIGHTCACHE_STARTED_PORT"
# Set in an engine that a builder has started.
BUILDER_SOCKET_VARIABLE = "WEIGHTCACHE_BUILDER_SOCKET"
MAX_SOCKET_PATH = 107  # sockaddr_un


@dataclass(frozen=True)
class SocketDir:
    path: Path

    @classmethod
    def locate(cls, given: str | os.PathLike[str] | None) -> SocketDir:
        chosen = given or os.environ.get(SOCKET_DIR_VARIABLE)
        if not chosen:
            raise SettingsError(
                f"no socket folder is set: pass one or set {SOCKET_DIR_VARIABLE}; "
                "in Kubernetes, give the pod the label weightcache.io/cache"
            )
        try:
            return cls(Path(chosen).expanduser().absolute())
        except RuntimeError:
            raise SettingsError(
                f"the socket folder {chosen} is in a home folder that is not known; give its whole path"
            ) from None

    def addressable(self) -> AbstractContextManager[SocketDir]:
        """For a client, which otherwise needs no /proc."""
        return self.opened() if len(os.fsencode(self.grpc)) > MAX_SOCKET_PATH else nullcontext(self)

    @contextmanager
    def opened(self) -> Iterator[SocketDir]:
        """Under a name that fits in a socket's address, and never comes to mean another folder."""
        descriptor = os.open(self.path, os.O_PATH | os.O_DIRECTORY)
        try:
            yield SocketDir(Path(f"/proc/self/fd/{descriptor}"))
        finally:
            os.close(descriptor)

    @property
    def grpc(self) -> Path:
        return self.path / "keeper.sock"

    @property
    def grpc_target(self) -> str:
        return f"unix:{quote(os.fsencode(self.grpc))}"

    @property
    def lease(self) -> Path:
        return self.path / "lease.sock"

    @property
    def lock(self) -> Path:
        return self.path / "keeper.lock"

    def manifest(self, component: str, rank: int) -> Path:
        return self.path / f"{component}.{rank}.manifest"
