"""The real SGLang and its own daemon, where it is installed."""

import json
import os
import signal
import subprocess
from contextlib import ExitStack, closing, suppress
from http.client import HTTPConnection
from importlib.util import find_spec

import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from tests.support.native import PROGRAM
from tests.support.processes import CLI, Keeper, children_of, eventually, free_address, http_get
from tests.support.wheels import FRUGAL

pytestmark = [pytest.mark.gpu, pytest.mark.alone, pytest.mark.timeout(3600)]

PATIENCE = 900  # a first start compiles kernels
# What it logs once it has mapped its daemon's weights.
ATTACHED = "Loaded model via IPC"


def save_model(folder, seed):
    """Attention kernels need heads of this size. Large weights keep the likeliest token well ahead."""
    config = transformers.LlamaConfig(
        vocab_size=256,
        hidden_size=256,
        intermediate_size=512,
        num_hidden_layers=2,
        num_attention_heads=4,
        max_position_embeddings=512,
        initializer_range=0.2,
    )
    torch.manual_seed(seed)
    transformers.LlamaForCausalLM(config).to(torch.bfloat16).save_pretrained(folder)
    words = Tokenizer(models.WordLevel({f"w{index}": index for index in range(256)}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, unk_token="w0", bos_token="w1", eos_token="w2"
    ).save_pretrained(folder)
    return folder


class Server:
    def __init__(self, command, log):
        self.address, self.log = free_address(), log
        host, port = self.address.split(":")
        with log.open("w") as output:
            self.process = subprocess.Popen(
                [*map(str, command), "--served-model-name=small", f"--host={host}", f"--port={port}"],
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    def tokens(self):
        eventually(self._is_healthy, PATIENCE)
        request = dict(model="small", prompt="w10 w11 w12 w13", max_tokens=16, temperature=0, ignore_eos=True)
        with closing(HTTPConnection(self.address, timeout=PATIENCE)) as connection:
            connection.request(
                "POST", "/v1/completions", json.dumps(request), {"Content-Type": "application/json"}
            )
            reply = json.load(connection.getresponse())
        assert reply["usage"]["completion_tokens"] == 16, reply
        return reply["choices"][0]["text"].split()

    def close(self):
        self.process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(120)
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def _is_healthy(self):
        assert self.process.poll() is None, self.log.read_text()[-5000:]
        with suppress(OSError):
            return http_get(self.address, "/health")[0] == 200
        return False


class Machine:
    def __init__(self, root, folder, stack):
        self._root, self._folder, self._stack = root, folder, stack

    def serve(self, model):
        # It relays its daemon's output, which would fill a pipe that nobody reads.
        to_log = ["sh", "-c", 'exec "$@" >"$0"', str(self._root / "keeper.log")]
        keeper = Keeper(model, self._folder, "--engine", "sglang", prefix=to_log, stderr=None)
        self._stack.enter_context(keeper)
        eventually(lambda: generation(keeper), PATIENCE)
        return keeper

    def from_disk(self, model):
        with closing(self._start([], model)) as server:
            return server.tokens()

    def launch(self, model):
        return self._start([*CLI, "launch", "--socket-dir", self._folder, "--"], model)

    def attached_tokens(self, server):
        tokens = server.tokens()
        assert ATTACHED in server.log.read_text()
        return tokens

    def _start(self, prefix, model):
        log = self._root / f"engine-{len(list(self._root.glob('engine-*')))}.log"
        server = Server([*prefix, *PROGRAM, model, *FRUGAL], log)
        self._stack.callback(lambda: server.process.returncode is None and server.close())
        return server


@pytest.fixture
def machine(tmp_path, socket_dir, monkeypatch):
    if not find_spec("sglang"):
        pytest.skip("needs sglang")
    monkeypatch.setenv("PATH", os.path.dirname(PROGRAM[0]), prepend=os.pathsep)
    monkeypatch.setenv("SGLANG_HOST_IP", "127.0.0.1")
    with ExitStack() as stack:
        yield Machine(tmp_path, socket_dir, stack)


def generation(keeper):
    """Each load has its own. None unless the keeper is ready."""
    status = keeper.status()
    return next((each.key.generation for each in status.shards if status.ready and not each.retired), None)


def test_the_tokens_are_those_from_disk_after_the_engine_and_then_the_daemon_is_killed(machine, tmp_path):
    model = save_model(tmp_path / "model", seed=0)
    expected = machine.from_disk(model)
    assert len(set(expected)) > 1
    keeper = machine.serve(model)
    loaded, first = generation(keeper), machine.launch(model)
    assert machine.attached_tokens(first) == expected

    for engine in children_of(first.process.pid):
        os.kill(engine, signal.SIGKILL)
    first.process.wait(120)
    second = machine.launch(model)
    assert machine.attached_tokens(second) == expected
    assert generation(keeper) == loaded

    second.close()
    (daemon,) = (child for guard in keeper.children() for child in children_of(guard))
    os.kill(daemon, signal.SIGKILL)
    eventually(lambda: generation(keeper) not in (None, loaded), PATIENCE)
    assert machine.attached_tokens(machine.launch(model)) == expected


def test_a_fine_tune_of_the_same_shape_is_not_served_the_old_weights(machine, tmp_path):
    model, tuned = save_model(tmp_path / "model", seed=0), save_model(tmp_path / "tuned", seed=1)
    expected = machine.from_disk(tuned)
    machine.serve(model)
    with closing(machine.launch(model)) as old:
        assert machine.attached_tokens(old) != expected

    refused = machine.launch(tuned)
    assert refused.process.wait(PATIENCE) == 1
    assert "has other weights" in refused.log.read_text()

    (tuned / "model.safetensors").replace(model / "model.safetensors")
    assert machine.attached_tokens(machine.launch(model)) == expected
