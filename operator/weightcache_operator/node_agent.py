"""Keeps a folder on this node for each socket volume.

A folder that the kubelet made would be root's alone, and `fsGroup` does not apply to a host path.
"""

import asyncio
import contextlib
import logging
import os
import shutil
import stat
from collections.abc import Iterator, Set
from pathlib import Path
from typing import NamedTuple

from weightcache.protocol.sockets import STORE_COPY_PREFIX
from weightcache_operator.api.names import ROLE_LABEL, SOCKETS_ROLE
from weightcache_operator.installation import SetupError
from weightcache_operator.kube import ApiError, Kube, connect, path
from weightcache_operator.pods.sockets import VOLUME_PREFIX

log = logging.getLogger(__name__)

_RESYNC_SECONDS = 60
_RETRY_SECONDS = 2
_BLOCK_BYTES = 4096


class _File(NamedTuple):
    parent_descriptor: int
    name: str
    size: int
    # Whether a start needs it, and its age.
    worth: tuple[bool, int]


def sync_folders(root: Path, volumes: Set[str], label: str | None = None) -> None:
    root.chmod(0o700)  # pods get in through their mounts; the node's own users stay out
    for folder in root.glob(f"{VOLUME_PREFIX}*"):
        if folder.name not in volumes:
            _remove(folder)
    for name in volumes:
        _make(root / name, label)


def _make(folder: Path, label: str | None) -> None:
    folder.mkdir(exist_ok=True)
    folder.chmod(0o1777)
    if label:  # the runtime relabels no host path
        os.setxattr(folder, "security.selinux", label.encode())


def _remove(folder: Path) -> None:
    log.info("removing %s", folder)
    with contextlib.suppress(RecursionError):  # one tenant's deep folders must not stop the agent
        shutil.rmtree(folder, onerror=lambda _, at, info: log.warning("%s stays: %s", at, info[1]))


def prune(folder: Path, limit: int) -> None:
    """Oldest files first, and needed ones last. No quota covers a host folder, so a tenant could fill it."""
    if sum(file.size for file in _files(folder)) <= limit:
        return
    log.warning("%s holds more than %d bytes: removing its oldest files", folder, limit)
    kept, best_to_go = 0, (False, 0)
    for worth, size in sorted(((file.worth, file.size) for file in _files(folder)), reverse=True):
        if (kept := kept + size) > limit * 0.8:
            best_to_go = worth
            break
    for file in _files(folder):
        if file.worth <= best_to_go:
            with contextlib.suppress(OSError):
                os.unlink(file.name, dir_fd=file.parent_descriptor)


def _files(folder: Path) -> Iterator[_File]:
    """By descriptor, so that no link that a pod makes can lead out. Sockets and locks are a keeper's life."""
    for place, _, files, parent in os.fwalk(folder):
        for name in files:
            with contextlib.suppress(OSError):
                found = os.stat(name, dir_fd=parent, follow_symlinks=False)
                if stat.S_ISREG(found.st_mode) and found.st_size + found.st_blocks:
                    size = max(found.st_blocks * 512, _BLOCK_BYTES)
                    yield _File(parent, name, size, (_is_needed(place, name), found.st_ctime_ns))


def _is_needed(folder: str, name: str) -> bool:
    """A keeper takes its weights back by the manifest, and engines start from a store's copied config."""
    return name.endswith(".manifest") or f"/{STORE_COPY_PREFIX}" in folder


async def run(root: Path, limit: int, label: str | None) -> None:
    if not root.is_dir():
        raise SetupError(f"--node-root {root} is no folder: make it, or mount the node's there")
    kube = await connect()
    while True:
        try:
            await _follow_until_resync(kube, root, limit, label)
        except ApiError as error:
            log.warning("cannot follow the volumes: %s", error)
            await asyncio.sleep(_RETRY_SECONDS)


async def _follow_until_resync(kube: Kube, root: Path, limit: int, label: str | None) -> None:
    where, ours = path("PersistentVolume"), {"labelSelector": f"{ROLE_LABEL}={SOCKETS_ROLE}"}
    listed = await kube.request("GET", where, query=ours)
    volumes = {volume["metadata"]["name"] for volume in listed["items"]}
    sync_folders(root, volumes, label)
    for name in volumes:
        with contextlib.suppress(RecursionError):
            prune(root / name, limit)
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_RESYNC_SECONDS):
            async for change, volume in kube.watch(where, listed["metadata"]["resourceVersion"], **ours):
                if change == "DELETED":
                    _remove(root / volume["metadata"]["name"])
                else:
                    _make(root / volume["metadata"]["name"], label)
