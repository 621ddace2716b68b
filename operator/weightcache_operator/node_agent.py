"""Keeps a folder on this node for each socket volume.

A folder that the kubelet made would be root's alone, and `fsGroup` does not apply to a host path.
"""

import logging
import shutil
import time
from collections.abc import Set
from pathlib import Path

import kubernetes
import urllib3

from weightcache_operator.api.names import ROLE_LABEL, SOCKETS_ROLE
from weightcache_operator.kube import load_config
from weightcache_operator.specs.sockets import VOLUME_PREFIX

log = logging.getLogger(__name__)

_RESYNC_SECONDS = 60
_RETRY_SECONDS = 2


def sync_folders(root: Path, volumes: Set[str]) -> None:
    root.chmod(0o700)  # pods get in through their mounts; the node's own users stay out
    for folder in root.glob(f"{VOLUME_PREFIX}*"):
        if folder.name not in volumes:
            log.info("removing %s", folder)
            shutil.rmtree(folder, onerror=lambda _, path, info: log.warning("%s stays: %s", path, info[1]))
    for name in volumes:
        (root / name).mkdir(exist_ok=True)
        (root / name).chmod(0o1777)


def run(root: Path) -> None:
    load_config()
    list_volumes = kubernetes.client.CoreV1Api().list_persistent_volume
    ours = {"label_selector": f"{ROLE_LABEL}={SOCKETS_ROLE}", "_request_timeout": 2 * _RESYNC_SECONDS}
    while True:
        try:
            listed = list_volumes(**ours)
            volumes = {volume.metadata.name for volume in listed.items}
            sync_folders(root, volumes)
            for event in kubernetes.watch.Watch().stream(
                list_volumes,
                resource_version=listed.metadata.resource_version,
                timeout_seconds=_RESYNC_SECONDS,
                **ours,
            ):
                change = volumes.discard if event["type"] == "DELETED" else volumes.add
                change(event["object"].metadata.name)
                sync_folders(root, volumes)
        except (kubernetes.client.ApiException, urllib3.exceptions.HTTPError) as error:
            log.warning("cannot follow the volumes: %s", error)
            time.sleep(_RETRY_SECONDS)
