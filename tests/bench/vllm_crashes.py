"""What a crash of vLLM's core costs an OpenAI client, beside a restart from disk."""

import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise
from statistics import median

import openai

from tests.vllm import stray_writes
from tests.vllm.servers import ON_GPU

STREAMS, CONTEXT, TOKENS = (64, 2048, 256) if ON_GPU else (4, 64, 96)
BATCH, BATCH_TOKENS = (128, 192) if ON_GPU else (2, 8)
PAUSED = "weightcache_core_pause_seconds_sum"


def client_of(server):
    """With the model's name."""
    client = openai.OpenAI(base_url=f"http://{server.address}/v1", api_key="none", max_retries=0)
    return client, client.models.list().data[0].id


def throughput(server, count=BATCH):
    began = time.monotonic()
    server.complete(BATCH_TOKENS, [list(range(100 + at, 164 + at)) for at in range(count)])
    return count * BATCH_TOKENS / (time.monotonic() - began)


class Streams:
    """Each with a prompt of its own. They note when each token arrives."""

    def __init__(self, server):
        (self._client, self._model), self._salt = client_of(server), str(time.time())
        self.tokens, self.times = ([[] for _ in range(STREAMS)] for _ in range(2))
        self._began, self._pool = time.monotonic(), ThreadPoolExecutor(STREAMS)
        self._work = [self._pool.submit(self._read, at) for at in range(STREAMS)]

    def _read(self, at):
        prompt = [100 + (at * 7 + place * (at + 1)) % 800 for place in range(CONTEXT)]
        more = dict(ignore_eos=True, return_token_ids=True, cache_salt=self._salt)
        for chunk in self._client.completions.create(
            model=self._model, prompt=prompt, max_tokens=TOKENS, temperature=0, stream=True, extra_body=more
        ):
            self.tokens[at] += chunk.choices[0].token_ids
            self.times[at] += [time.monotonic()] * len(chunk.choices[0].token_ids)

    def finish(self):
        self.failed = sum(
            bool(work.exception()) or len(tokens) != TOKENS
            for work, tokens in zip(self._work, self.tokens, strict=True)
        )
        self.seconds = time.monotonic() - self._began
        self.pause = max(later - earlier for times in self.times for earlier, later in pairwise(times))
        self._pool.shutdown()
        return self


def at_rest(bench, name, server, runs):
    """The streams are bound by their client, so a batch and a lone request show what the server costs."""
    throughput(server)  # which loads kernels
    for _ in range(runs):
        bench.note(f"{name}_batch_per_s", throughput(server))
        bench.note(f"{name}_lone_token_s", 1 / throughput(server, 1))
        streams = Streams(server).finish()
        bench.note(f"{name}_streamed_per_s", STREAMS * TOKENS / streams.seconds)
        # A busy client reads in bursts, so single gaps say little.
        durations = [times[-1] - times[0] for times in streams.times]
        bench.note(f"{name}_between_tokens_s", median(durations) / (TOKENS - 1))
    return streams.tokens


def through_a_crash(bench, name, server, crash=signal.SIGKILL, undisturbed=()):
    core, streams = server.living()[0], Streams(server)
    server.until(lambda: min(map(len, streams.tokens)) >= TOKENS // 8)
    crashed = time.monotonic()
    core.send_signal(crash)
    bench.note(f"{name}_failed", streams.finish().failed)
    # The server's count, as its client may lag behind.
    for count in re.findall(r"Open requests: (\d+)", server.log)[-1:]:
        bench.note(f"{name}_open", int(count))
    bench.note(f"{name}_longest_pause_s", streams.pause)
    if undisturbed:
        bench.note(f"{name}_identical", sum(map(list.__eq__, streams.tokens, undisturbed)))
    bench.keep(f"{name}_arrivals_s", [round(each - crashed, 4) for each in streams.times[-1]])


def with_a_standby(bench, runs):
    stray_writes.add_to(bench.site)
    server = bench.start("standby", through=["run", "--standby", f"--max-crashes={2 * runs + 2}"])

    def has_standby():
        assert "The standby has ended" not in server.log, server.log[-6000:]
        return server.metric("weightcache_standby_ready")

    while not has_standby():
        bench.note("while_standby_starts_failed", Streams(server).finish().failed)
    # This fills the prefix cache, all of which a takeover checks.
    undisturbed, (client, model) = at_rest(bench, "standby", server, runs), client_of(server)
    ask = partial(client.completions.create, model=model, prompt=[*range(100, 132)], max_tokens=1)
    ask(temperature=0)
    bench.note("undisturbed_identical", sum(map(list.__eq__, Streams(server).finish().tokens, undisturbed)))
    for _ in range(runs):
        paused = server.metric(PAUSED)
        core, began = server.living()[0], time.monotonic()
        core.kill()
        ask(temperature=0)
        bench.note("standby_first_token_s", time.monotonic() - began)
        bench.note("standby_takeover_s", server.metric(PAUSED) - paused)
        server.until(has_standby)
        through_a_crash(bench, "standby", server, signal.SIGKILL, undisturbed)
        server.until(has_standby)
    through_a_crash(bench, "fault", server, stray_writes.FAULT, undisturbed)
    return server


def targets(of):
    """As rows of a name, a value, and its least or its most."""

    def against_disk(row):
        return of(f"standby_{row}") / of(f"disk_{row}")

    first = of("standby_first_token_s")
    trials = ("standby", "fault", "while_standby_starts")
    return [
        ("kill -9 to a first token, with a standby (s)", first, None, 0.25),
        ("The same, against disk", of("disk_s") / first, 100, None),
        ("Streams that failed", sum(of(f"{name}_failed", sum) for name in trials), None, 0),
        ("KV memory given up for the standby (GiB)", of("disk_kv_gib") - of("standby_kv_gib"), None, 4.5),
        ("Their longest pause, with a standby (s)", of("standby_longest_pause_s"), None, 0.5),
        ("A batch's throughput at rest, against disk", against_disk("batch_per_s"), 0.98, None),
        ("The streams' throughput at rest, against disk", against_disk("streamed_per_s"), 0.98, None),
        ("Time between a lone request's tokens, against disk", against_disk("lone_token_s"), None, 1.02),
        ("Time between a stream's tokens, against disk", against_disk("between_tokens_s"), None, 1.02),
    ]
