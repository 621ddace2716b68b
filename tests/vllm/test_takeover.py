"""Under `weightcache run`, vLLM's server outlives its core, and open requests go on."""

import json
import os
import random
import re
import signal
import time
from contextlib import closing, suppress
from functools import partial
from http.client import HTTPConnection

import openai
import psutil
import pytest
from safetensors.torch import load_file

from tests.support.processes import cli, http_get
from tests.vllm.checkpoints import CASES, image_request, write_tensors
from tests.vllm.faults import POISON, Brake
from tests.vllm.servers import EAGER, EXTENSIBLE, ON_GPU, await_end
from weightcache.client.restarts import LONG_RUN_SECONDS
from weightcache.protocol.status import restarts_in

pytestmark = pytest.mark.timeout(1200)

# A context that is computed again is summed in another order, which float32 keeps from changing a token.
FLAGS = [*EAGER, "--dtype=float32", "--max-num-seqs=16", "--served-model-name=base"]
CHAT = [dict(role="user", content="Hello")]
LIST = dict(type="array", items=dict(enum=["north", "east", "south", "west"]), minItems=6, maxItems=6)
SCHEMA = dict(type="object", properties=dict(way=LIST), required=["way"], additionalProperties=False)
TOOL = dict(type="function", function=dict(name="walk", parameters=SCHEMA, strict=True))
LATE_FAILURE = f"""
def register():
    import time
    from vllm.v1.core.sched.scheduler import Scheduler
    Scheduler.__init__ = lambda *_, **__: time.sleep({LONG_RUN_SECONDS}) or 1 / 0
"""


def ask(server, body):
    """What an OpenAI client makes of the answer, less what differs each time."""
    client = openai.OpenAI(base_url=f"http://{server.address}/v1", api_key="none", max_retries=0)
    body = dict(model="base", max_tokens=32, temperature=0, ignore_eos=True, return_token_ids=True) | body
    known = {name: body.pop(name) for name in ("model", "prompt", "messages", "stream") if name in body}
    usage = dict(stream_options=dict(include_usage=True)) if known.get("stream") else {}
    api = client.completions if "prompt" in known else client.chat.completions
    with client:
        reply = api.create(**known, **usage, extra_body=body)
        chunks = [each.model_dump() for each in (reply if known.get("stream") else [reply])]
    choices = {}
    for choice in (each for chunk in chunks for each in chunk["choices"]):
        said = choices.setdefault(choice["index"], dict(tokens=[], text="", logprobs=[]))
        message, logprobs = choice.get("delta") or choice.get("message") or {}, choice["logprobs"] or {}
        calls = "".join(each["function"]["arguments"] or "" for each in message.get("tool_calls") or ())
        said["tokens"] += choice.get("token_ids") or ()
        said["text"] += choice.get("text") or message.get("content") or calls
        said["logprobs"] += logprobs.get("token_logprobs") or [
            each["logprob"] for each in logprobs.get("content") or ()
        ]
        said["end"] = choice["finish_reason"]
    (counts,) = (chunk["usage"] for chunk in chunks if chunk["usage"])
    return choices, counts["prompt_tokens"], counts["completion_tokens"]


def like(answer):
    choices, *counts = answer
    near = {
        at: dict(said, logprobs=pytest.approx(said["logprobs"], abs=0.02 if ON_GPU else 1e-3))
        for at, said in choices.items()
    }
    return near, *counts


def end_core(server, act):
    before = server.log.count("has taken over")
    act(server.living()[0])
    server.until(lambda: server.log.count("has taken over") > before)


def ranks_of(server, core):
    return [each for each in server.living("Worker") if each in core.children()] or [core]


def test_every_kind_of_request_goes_on_through_every_kind_of_death(site, tmp_path, pool):
    adapter, arguments = CASES["lora"].make(tmp_path), [*FLAGS, "--dtype=bfloat16" if ON_GPU else "-tp=2"]
    if ON_GPU:  # whose kernels for adapters take no float32
        site.env["VLLM_BATCH_INVARIANT"] = "1"
    keeper = site.keeper(tmp_path, arguments).ready()
    brake, tools = Brake(site), ["--enable-auto-tool-choice", "--tool-call-parser=hermes"]
    site.env.update(VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS="30", VLLM_WORKER_SHUTDOWN_TIMEOUT_SECONDS="60")
    site.env["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] = "1"
    server = site.server(tmp_path, [*arguments, *adapter, *tools], ["run", "--standby", "--max-crashes=9"])
    server.complete(1)

    plain, bounded = dict(prompt="Once upon a time", logprobs=0), dict(ignore_eos=False, max_tokens=200)
    bounded |= dict(frequency_penalty=2, stream=True)  # or this model would write white space for ever
    sampled = dict(plain, temperature=1, seed=3, stream=True)
    text = ask(server, sampled)[0][0]["text"]
    requests = [
        plain,
        dict(plain, stream=True),
        dict(plain, model="adapter"),
        dict(plain, echo=True, prompt_logprobs=1),
        dict(sampled, stop=[text[-7:-3]]),
        dict(sampled, seed=7, n=2),
        dict(plain, frequency_penalty=2, presence_penalty=1),
        dict(messages=CHAT, logprobs=True, stream=True),
        dict(bounded, messages=CHAT, structured_outputs=dict(regex=r"([a-c]\d){16}")),
        dict(
            bounded,
            messages=CHAT,
            tools=[TOOL],
            tool_choice=dict(type="function", function=dict(name="walk")),
        ),
    ]
    expected = [*pool.map(partial(ask, server), requests)]
    assert expected[4][0][0]["end"] == "stop"
    assert len({str(each[0][0]["tokens"]) for each in expected}) >= 8
    assert len(json.loads(expected[-1][0][0]["text"])["way"]) == 6

    def kill_the_standby_first(core):
        (standby := server.living()[1]).kill()
        await_end([standby])
        core.kill()

    def kill_a_rank(core):
        first, *others = ranks_of(server, core)
        for each in others:  # as if they waited for it, in a collective
            each.suspend()
        first.kill()

    def hang_before_a_slow_call(core):
        core.suspend()
        pool.submit(
            server.post, "/v1/load_lora_adapter", dict(lora_name="two", lora_path=f"{tmp_path}/adapter")
        )

    deaths = [psutil.Process.kill, psutil.Process.terminate, hang_before_a_slow_call]
    brake.hold_at(5)
    answers = [pool.submit(ask, server, each) for each in requests]
    for count, death in enumerate([*deaths, kill_a_rank, kill_the_standby_first], 1):
        brake.hold_at(5 * count)
        server.until(lambda: brake.holds(len(requests) + 1))
        server.await_standby()
        end_core(server, death)
        assert http_get(server.address, "/health")[0] == 200
    brake.release()

    assert [each.result() for each in answers] == [*map(like, expected)]
    assert server.log.count("Open requests: 11") == 5
    assert server.metric("weightcache_core_pause_seconds_count") == 5
    assert server.metric("vllm:request_queue_time_seconds_sum") > 0
    by_rank = dict(CoreKilled=3) if ON_GPU else dict(CoreKilled=2, CoreFailed=1)
    assert restarts_in(keeper.status()) == dict(CoreExited=1, CoreHung=1, **by_rank)

    tree = server.tree()
    server.process.terminate()
    assert server.process.wait(120) == 0
    assert "is used by process" not in server.log  # with the runner's command line
    await_end(tree)


def test_a_crash_costs_only_the_request_that_caused_it_and_a_crash_loop_ends_the_run(site, tmp_path, pool):
    arguments = [*CASES["multimodal"].make(tmp_path), *FLAGS]
    keeper = site.keeper(tmp_path, arguments).ready()
    brake, server = Brake(site), site.server(tmp_path, arguments, ["run"])
    server.complete(1)
    # By default the second sending of an image would only name it.
    requests = [image_request("base", logprobs=True), dict(prompt="Once upon a time", stream=True)]
    expected = [ask(server, each) for each in requests]

    brake.hold_at(4)
    answers = [pool.submit(ask, server, each) for each in requests]
    server.until(lambda: brake.holds(2))
    poisoned = pool.submit(ask, server, dict(prompt=POISON, n=4, temperature=1))
    server.until(lambda: "The core has died" in server.log)
    brake.release()
    with pytest.raises(openai.InternalServerError, match="this request makes vLLM's core crash"):
        poisoned.result()
    assert [each.result() for each in answers] == [*map(like, expected)]
    # By default a client tries twice more.
    deaths = server.log.count("The core has died")
    with pytest.raises(openai.InternalServerError, match="this request makes vLLM's core crash"):
        ask(server, dict(prompt=POISON, n=4, temperature=1))
    assert server.log.count("The core has died") == deaths <= 4

    # A connection that is made while there is no server waits for the next.
    server.complete(1)
    tree, api_server = server.tree(), server.pid_of("APIServer")
    os.kill(api_server, signal.SIGKILL)
    await_end(tree[2:])
    assert ask(server, requests[1]) == expected[1]
    assert restarts_in(keeper.status())["ServerEnded"] == 1

    brake.hold_at(1)
    lost = pool.submit(ask, server, requests[1])
    server.until(lambda: brake.holds(1))
    while not lost.done():
        for core in server.living():
            with suppress(psutil.NoSuchProcess):
                core.kill()
        time.sleep(0.05)
    with pytest.raises(openai.APIError, match="5 short or fruitless runs in a row"):
        lost.result()
    assert server.process.wait(120) == 1


@pytest.mark.long
@pytest.mark.alone
def test_twenty_kills_under_load_fail_nothing_and_leak_nothing(site, tmp_path, pool):
    own = CASES["bf16-dense"].make(tmp_path)
    keeper = site.keeper(tmp_path, [*own, *FLAGS]).ready()
    arguments = [*own, *EXTENSIBLE, *FLAGS[len(EAGER) :], "--block-size=32"]
    (sockets := site.folder / "z").mkdir()
    site.env["VLLM_RPC_BASE_PATH"] = str(sockets)
    server = site.server(tmp_path, arguments, ["run", "--standby", "--max-crashes=99"])
    server.complete(1)
    requests = [dict(prompt=[100 + at] * 40, stream=bool(at % 2), max_tokens=40) for at in range(4)]
    expected, is_loaded = [ask(server, each) for each in requests], True

    def keep_asking(at):
        while is_loaded:
            assert ask(server, requests[at]) == expected[at]

    def holdings():
        """Once they have settled, as a connection may close between two of the counts."""
        server.await_standby()
        readings = []
        while len(readings) < 3 or len({*readings[-3:]}) > 1:
            time.sleep(0.3)
            readings.append(read_holdings())
        return readings[-1]

    def read_holdings():
        process = psutil.Process(server.pid_of("APIServer"))
        files = process.num_fds() - len(process.net_connections("tcp"))
        return len(server.tree()), files, len([*sockets.iterdir()]), keeper.status().leases

    # vLLM freezes the first core's client with its other objects, so that is never collected.
    end_core(server, psutil.Process.kill)
    began, before, chance = time.monotonic(), holdings(), random.Random(0)
    load, standby_seconds = (
        [pool.submit(keep_asking, at) for at in range(len(requests))],
        time.monotonic() - began,
    )
    for _ in range(20):
        tokens = server.metric("vllm:generation_tokens_total") + 40
        time.sleep(chance.uniform(0, 1.5 * standby_seconds))  # so that many kills meet a standby as it starts
        server.until(lambda: server.metric("vllm:generation_tokens_total") > tokens)  # noqa: B023
        end_core(server, psutil.Process.kill)
    is_loaded = False
    assert [each.result() for each in load] == [None] * len(load)
    assert holdings() == before
    assert len(re.findall(r"Took over the KV memory, with [1-9]", server.log)) == 21


@pytest.mark.long
def test_a_server_that_fails_late_in_its_start_ends_the_run(site, tmp_path):
    arguments = [*CASES["bf16-dense"].make(tmp_path), *FLAGS]
    site.keeper(tmp_path, arguments).ready()
    site.add_plugin("late", LATE_FAILURE)
    assert (
        "giving up after 1 short runs"
        in site.server(tmp_path, arguments, ["run", "--max-crashes=1"]).failure()
    )


@pytest.mark.long
def test_no_answer_mixes_two_models(site, tmp_path, pool):
    arguments = [*CASES["bf16-dense"].make(tmp_path), *FLAGS]
    keeper = site.keeper(tmp_path, arguments).ready()
    brake, server = Brake(site), site.server(tmp_path, arguments, ["run", "--standby"])
    server.complete(1)
    server.await_standby()
    expected = ask(server, request := dict(prompt=[100] * 9, max_tokens=40))

    brake.hold_at(4)
    cut_short = pool.submit(ask, server, request)
    server.until(lambda: brake.holds(1))
    tensors = load_file(tmp_path / "model.safetensors")
    tensors["model.norm.weight"] *= -1
    write_tensors(tmp_path / "model.safetensors", tensors)
    assert cli("reload", "--socket-dir", keeper.folder.path).returncode == 0
    server.living()[0].kill()
    brake.release()
    with pytest.raises(openai.InternalServerError, match="the next core has other weights"):
        cut_short.result()
    server.until(lambda: "forking another" in server.log)
    assert ask(server, request)[0][0]["tokens"][0] != expected[0][0]["tokens"][0]


@pytest.mark.long
def test_aborts_pauses_and_drains_mean_what_they_do_without_us(site, tmp_path, pool):
    arguments = [*CASES["bf16-dense"].make(tmp_path), *FLAGS, "--shutdown-timeout=200"]
    site.keeper(tmp_path, arguments).ready()
    site.env["VLLM_SERVER_DEV_MODE"] = "1"
    brake, server = Brake(site), site.server(tmp_path, arguments, ["run"])
    server.complete(1)
    expected = ask(server, request := dict(prompt="Once upon a time", stream=True))

    # A client that leaves between two cores is not served by the second.
    brake.hold_at(4)
    with closing(HTTPConnection(server.address)) as leaving:
        body = json.dumps(dict(request, max_tokens=32, ignore_eos=True))
        leaving.request("POST", "/v1/completions", body, {"Content-Type": "application/json"})
        server.until(lambda: brake.holds(1))
        server.living()[0].kill()
        server.until(lambda: "Open requests: 1" in server.log)
    server.until(lambda: "has taken over" in server.log)
    brake.release()
    assert ask(server, request) == expected
    assert server.metric("vllm:generation_tokens_total") <= 1 + 32 + 5 + 32

    assert server.post("/pause", {})
    server.living()[0].kill()
    server.until(lambda: "forking another" in server.log)
    assert "the next would lack what pause_generation did" in server.log
    server.complete(1)

    brake.hold_at(6)
    draining = pool.submit(ask, server, request)
    server.until(lambda: brake.holds(1))
    server.process.terminate()
    server.until(lambda: "mode=drain timeout=200s" in server.log.rpartition("forking another")[2])
    brake.release()
    assert draining.result() == expected
    assert server.process.wait(120) == 0
    assert "never retrieved" not in server.log
