"""Several GPUs, with their UUIDs as stand-ins for them."""

import asyncio

import pytest

from weightcache import CacheMissError, UnavailableError
from weightcache.protocol import messages as pb
from weightcache.protocol.sockets import SocketDir
from weightcache_daemon.keeper.cache import Cache
from weightcache_daemon.keeper.options import KeeperOptions
from weightcache_daemon.keeper.shards import Key, Shard
from weightcache_daemon.keeper.state import State
from weightcache_daemon.settings import Settings, WarmUp


def rank_for(folder, gpus=("GPU-c", "GPU-a", "GPU-b"), released=(), **wanted):
    settings, state = [Settings("model", ranks=3)], State(["model"])
    cache = Cache(settings, KeeperOptions(SocketDir(folder), WarmUp(str(folder))), state, None)
    cache.state.configure("model", pb.RunningConfig(gpus=dict.fromkeys(gpus)))
    for rank, device in enumerate(gpus):
        manifest = pb.Manifest(key=pb.ShardKey(component="model", rank=rank), device=device)
        manifest.fingerprint.source.path = bytes(folder)
        cache.state.add(Shard(pb.ManifestReply(manifest=manifest), ()))
    cache.state.end_load(["model"])
    for rank in released:
        cache.state.release(Key("", "model", rank))
    return asyncio.run(cache.shard_for(pb.Acquire(component="model", **wanted), print)).key.rank


def test_a_rank_is_found_by_its_gpus_uuid(tmp_path):
    assert [rank_for(tmp_path, device=f"GPU-{name}") for name in "abc"] == [1, 2, 0]
    assert rank_for(tmp_path, rank=2) == 2


def test_another_gpu_is_a_miss_that_names_both(tmp_path):
    with pytest.raises(CacheMissError, match=r"rank 0 on GPU-c, .* the engine is on GPU-d"):
        rank_for(tmp_path, device="GPU-d")


def test_a_released_rank_is_not_answered_with_another(tmp_path):
    with pytest.raises(UnavailableError, match="released"):
        rank_for(tmp_path, released=[1], device="GPU-a")
    with pytest.raises(CacheMissError, match="pass rank="):
        rank_for(tmp_path, gpus=["GPU-a"] * 3, released=[0, 1], device="GPU-a")
