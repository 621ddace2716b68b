"""The builder process. Its argument is the descriptor of a socket to the keeper, whose orders it follows."""

import contextlib
import gc
import os
import queue
import socket
import sys
import threading
import traceback
from collections.abc import Sequence
from typing import Any

from weightcache.engines.custom import functions
from weightcache.errors import WeightCacheError, out_of_memory, summary
from weightcache.protocol import messages as pb
from weightcache.protocol.framing import MAX_MANIFEST_FRAME, FrameSocket, close_all
from weightcache.protocol.status import as_failure, printable
from weightcache_daemon.builder import build, verify
from weightcache_daemon.builder.engine.build import EngineBuild
from weightcache_daemon.builder.move import move
from weightcache_daemon.builder.orders import Action
from weightcache_daemon.builder.resolve import resolve
from weightcache_daemon.builder.warmup import meter, work
from weightcache_daemon.builder.warmup.sweep import sweep
from weightcache_daemon.errors import BuilderError, WarmUpError, out_of_space
from weightcache_daemon.process import system
from weightcache_daemon.settings import Config, Settings, WarmUp, from_json

Order = tuple[pb.BuilderOrder, tuple[int, ...]]


class _Builder:
    def __init__(self, keeper: FrameSocket[pb.BuilderOrder]) -> None:
        self._keeper = keeper
        self._loaded: list[build.LoadedShard] = []
        self._engine: EngineBuild | None = None

    def follow(self, order: pb.BuilderOrder, descriptors: tuple[int, ...]) -> None:
        tell = self._tell
        resident = order.resident if order.HasField("resident") else None
        match order.action:
            case Action.PLAN:
                settings = from_json(Settings, order.details)
                caches = from_json(WarmUp, order.warm_up).folder.path
                tell(plan=resolve(settings, resident, order.with_digest, caches, tell))
            case Action.LOAD:
                self._loaded = [build.load(from_json(Config, order.details), order.key, order.rendezvous)]
                tell(demand=self._loaded[0].demand())
            case Action.FILL:
                published, segments = build.fill(self._loaded.pop(), lambda done: tell(done_bytes=done))
                tell(segments, published=published)
            case Action.COMPARE:
                tell(outcome=verify.compare(self._loaded.pop(), order.resident, descriptors))
            case Action.CHECK:
                tell(outcome=verify.check(order.resident, descriptors, order.details))
            case Action.START | Action.READ_TUNING | Action.STOP:
                engine = self._engine_build(order)
                steps = {
                    Action.START: engine.start,
                    Action.READ_TUNING: engine.read_tuning,
                    Action.STOP: engine.stop,
                }
                steps[order.action]()
                tell(outcome=pb.Outcome())
            case Action.TAKE:
                published, segments = self._engine_build(order).take(order.key.rank)
                tell(segments, published=published)
            case Action.ADOPT:
                settings = from_json(Settings, order.details)
                objection = verify.objection_to(order.resident, descriptors, settings)
                tell(outcome=pb.Outcome(differences=[objection] if objection else []))
            case Action.DIGEST:
                tell(digest=functions.code_digest(order.details))
            case Action.MOVE:
                moved, segments = move(order, descriptors)
                tell(segments, moved=moved)
            case Action.TUNE | Action.WARM | Action.PROBE:
                self._keeper.send(work.follow(order, descriptors, lambda note: tell(note=printable(note))))
            case Action.SWEEP:
                swept = sweep()
                if resident and not verify.is_intact(resident, descriptors):
                    raise WarmUpError(
                        "the warm-up has written to the weights; declare those tensors --writable"
                    )
                tell(swept=swept)
            case Action.MEASURE:
                tell(readings=meter.read(order.devices))
        close_all(descriptors)

    def _tell(self, descriptors: Sequence[int] = (), **news: Any) -> None:
        self._keeper.send(pb.BuilderReport(**news), descriptors)

    def _engine_build(self, order: pb.BuilderOrder) -> EngineBuild:
        self._engine = self._engine or EngineBuild(
            from_json(Config, order.details),
            from_json(WarmUp, order.warm_up),
            order.resident.manifest,
            self._tell,
        )
        return self._engine


def _listen(keeper: FrameSocket[pb.BuilderOrder], orders: queue.SimpleQueue[Order]) -> None:
    """In a thread, so that the builder goes with its keeper whatever it is doing."""
    with contextlib.suppress(OSError):
        while True:
            orders.put(keeper.receive())
    system.kill_group(0)  # it leads a group of its own, which has any compiler that it has started


def main() -> None:
    # Full collections would walk the records of all the tensors so far, again and again.
    gc.set_threshold(*gc.get_threshold()[:2], 10_000)
    keeper = FrameSocket(socket.socket(fileno=int(sys.argv[1])), pb.BuilderOrder, MAX_MANIFEST_FRAME)
    keeper.socket.set_inheritable(False)
    orders: queue.SimpleQueue[Order] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(keeper, orders), daemon=True).start()
    builder = _Builder(keeper)
    while True:
        try:
            builder.follow(*orders.get())
        except WeightCacheError as error:
            keeper.send(pb.BuilderReport(failure=as_failure(error)))
        except Exception as error:
            if not (known := out_of_memory(error) or out_of_space(error)):
                traceback.print_exc()
            failure = as_failure(known or BuilderError(summary(error)))
            keeper.send(pb.BuilderReport(failure=failure))


if __name__ == "__main__":
    try:
        main()
    except BaseException:  # a custom engine may call sys.exit
        traceback.print_exc()
    os._exit(1)
