"""A rollout and then an upgrade under load, on a GPU with no room for a second copy of the weights."""

import re
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from tests.vllm.servers import EARLIER, ON_GPU, Process
from tests.vllm.test_rollout import size_after_growth

CLIENTS, CONTEXT, TOKENS = (16, 1024, 64) if ON_GPU else (1, 40, 8)
FILLING = [] if ON_GPU else ["--gpu-memory-utilization=0.9", "--block-size=32"]
# It leaves less than the weights' size beside them.
BALLAST = """
import time, torch
held = torch.empty(torch.cuda.mem_get_info()[0] - int(1.99 * {size}), dtype=torch.uint8, device="cuda")
print("held", flush=True)
time.sleep(3600)
"""


@contextmanager
def under_load(bench, name, server):
    """Each request is tried once."""

    def send(client):
        while not done.wait(0 if ON_GPU else 0.3):
            began, prompt = time.monotonic(), [100 + (client + len(seconds)) % 800] * CONTEXT
            reply = server.post("/v1/completions", dict(prompt=prompt, max_tokens=TOKENS, ignore_eos=True))
            failures.append(not reply or reply["usage"]["completion_tokens"] != TOKENS)
            seconds.append(time.monotonic() - began)

    done, seconds, failures = threading.Event(), [], []
    with ThreadPoolExecutor(CLIENTS) as pool:
        clients = pool.map(send, range(CLIENTS))
        try:
            yield
        finally:
            done.set()
    list(clients)
    bench.note(f"{name}_requests", len(seconds))
    bench.note(f"{name}_failed", sum(failures))
    bench.note(f"{name}_longest_request_s", max(seconds))


def replace(bench, name, old):
    with under_load(bench, name, old):
        new = bench.start(name, FILLING, ["run", "--max-crashes=2"])
    with under_load(bench, name, new):
        old.process.terminate()
        bench.note(f"{name}_blocks", size_after_growth(new))
    return new


def rollouts(bench, *_):
    if ON_GPU:
        size = sum(path.stat().st_size for path in bench.model.glob("*.safetensors"))
        ballast = bench.site.start(Process, [sys.executable, "-c", BALLAST.format(size=size)])
        ballast.until(lambda: "held" in ballast.log)
    else:
        bench.site.share_a_stand_in_gpu(is_tight=True)
    with bench.site.with_release(EARLIER):
        keeper = bench.build()
        first = bench.start("first", FILLING, ["run"])
        keeper.until(lambda: keeper.status().has_lender)
        second = replace(bench, "rollout", first)
    upgraded = replace(bench, "upgrade", second)
    bench.note("upgrade_own_mib", float(re.search(r"kept (\S+) MiB of its own", upgraded.log)[1]))
    bench.kill_core(upgraded)
    upgraded.kill()
    keeper.kill()
    plain = bench.start("disk", FILLING)
    bench.note("disk_blocks", int(re.search(r"Extended KV cache to (\d+)", plain.log)[1]))


def targets(of):
    *_, upgraded, restarted, plain = of("answers", list)
    return [
        ("Requests that failed", of("rollout_failed", sum) + of("upgrade_failed", sum), None, 0),
        ("KV blocks after an upgrade, against disk", of("upgrade_blocks") / of("disk_blocks"), 0.99, None),
        ("The upgraded engine answers as from disk", upgraded == restarted == plain, 1, None),
    ]
