"""Stand-in keepers: the product's gRPC server and state, with no model behind them."""

import asyncio

from weightcache.protocol import messages as pb
from weightcache.protocol.status import ConditionType, Stage
from weightcache_daemon.keeper.servers.services import status_server
from weightcache_daemon.keeper.shards import Shard
from weightcache_daemon.keeper.state import State

_PORT = 7480
_LOAD_SECONDS = 1


class StandInKeeper(State):
    def __init__(self, ip, identity):
        super().__init__(["model"])
        self.streams = 0
        self.configure("model", pb.RunningConfig(transport="memfd"))
        self.enter(Stage.LOADING)
        self.server = status_server(self, f"{ip}:{_PORT}", {}, identity)

    def changes(self):
        self.streams += 1  # shows when a restarted controller has come back
        return super().changes()

    def become_ready(self):
        manifest = pb.Manifest(key=pb.ShardKey(component="model"), segments=[pb.Segment(size=1 << 30)])
        done = manifest.preparation
        done.tuning.verdict.CopyFrom(pb.Condition(type=ConditionType.AUTOTUNED, status=True, reason="Tuned"))
        done.clean_up.verdict.CopyFrom(
            pb.Condition(type=ConditionType.WORKSPACE_RELEASED, status=True, reason="BuilderExited")
        )
        self.add(Shard(pb.ManifestReply(manifest=manifest), ()))
        self.end_load(["model"])


class Keepers(dict):
    """By their caches' keys."""

    def __init__(self):
        # The caches whose keepers keep loading until they are told to be ready.
        self.held = set()

    async def start(self, key, ip, identity):
        keeper = self[key] = StandInKeeper(ip, identity)
        await keeper.server.start()
        if key not in self.held:
            asyncio.get_running_loop().call_later(_LOAD_SECONDS, keeper.become_ready)
        return keeper

    async def close(self):
        await asyncio.gather(*(keeper.server.stop(None) for keeper in self.values()))
