"""Whether cost grows faster than the job: ten times the leases, and ten times the tensors. Needs no GPU."""

import argparse
import resource
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy
from safetensors.numpy import save_file

from tests.support.models import save_constant
from tests.support.processes import Keeper, run_engine
from weightcache.client.lease import Lease
from weightcache.protocol import messages as pb
from weightcache.protocol.sockets import SocketDir

# Ten times the job may take this many times as long.
LIMIT = 12
ATTACH = """
    import sys, time, torch, weightcache
    start = time.perf_counter()
    cache = weightcache.attach(sys.argv[1])
    print(time.perf_counter() - start)
"""


def leases(scratch, count):
    model = save_constant(scratch / "model.safetensors", 1)
    with Keeper(model, scratch / "sockets", "--device=cpu") as keeper:
        folder, start = SocketDir(keeper.ready().folder), time.perf_counter()
        held = [Lease(folder, pb.Acquire(component="model"), None) for _ in range(count)]
        for lease in held:
            lease.close()
        Lease(folder, pb.Acquire(component="model"), None).close()  # it queues behind the closes
        return {"taking and closing leases": time.perf_counter() - start}


def tensors(scratch, count):
    small = {f"model.layers.{index}.weight": numpy.full(64, index, numpy.float32) for index in range(count)}
    save_file(small, model := scratch / "model.safetensors")
    with Keeper(model, scratch / "sockets", "--device=cpu") as keeper:
        stages = {each.stage: each.seconds for each in keeper.ready().status().stage_times}
        return {
            "a load": stages["Loading"] + stages["Filling"],
            "an attach": run_engine(ATTACH, keeper.folder),
        }


def medians(measure, count, runs):
    found = []
    for _ in range(runs):
        with tempfile.TemporaryDirectory() as scratch:
            found.append(measure(Path(scratch), count))
    return {name: statistics.median(each[name] for each in found) for name in found[0]}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5)
    runs, worst = parser.parse_args().runs, 0
    resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
    for measure, count in ((leases, 100), (tensors, 20_000)):
        few, many = (medians(measure, each, runs) for each in (count, 10 * count))
        for name in few:
            worst = max(worst, ratio := many[name] / few[name])
            print(
                f"{name}: {few[name]:.3f} s for {count:,}, and {many[name]:.3f} s, or {ratio:.1f} times that"
            )
    return int(worst > LIMIT)


if __name__ == "__main__":
    sys.exit(main())
