"""One node's daemon and engine, as SGLang's official wheel sees our command lines."""

import os

import pytest
import torch
import transformers
from safetensors.torch import save_file

from tests.support import wheels
from tests.support.processes import eventually, is_running
from weightcache import caches
from weightcache.protocol import messages as pb
from weightcache.protocol.command_lines.dialects import SGLANG
from weightcache_daemon.launcher.command import Command
from weightcache_daemon.native import plan
from weightcache_daemon.native.base import Start
from weightcache_daemon.native.engines import engine_for
from weightcache_daemon.settings import Settings
from weightcache_daemon.sources.examine import examine

# The first test may install it.
WHEEL_MARKS = [pytest.mark.timeout(1800), pytest.mark.xdist_group("wheels")]

LEADER = "127.0.0.2"
SHAPE = dict(vocab_size=256, hidden_size=512, num_attention_heads=8, num_key_value_heads=8, dtype="bfloat16")


def save_model(folder, value=0.0):
    """Experts, so that every kind of parallelism applies. Nothing here reads its weights."""
    config = transformers.Qwen3MoeConfig(
        architectures=["Qwen3MoeForCausalLM"], num_hidden_layers=4, num_experts=8, **SHAPE
    )
    config.save_pretrained(folder)
    save_file({"weight": torch.full([4], value)}, folder / "model.safetensors")
    return folder


class Node:
    """What a keeper and a launcher would run there, and what the wheel makes of it."""

    def __init__(
        self, wheel, model, folder, cache_dir, words, transport="vmm", nodes=1, rank=0, leader_host=LEADER
    ):
        self.wheel, self.model = wheel, model
        settings = Settings(str(model), engine="sglang", engine_args=words)
        options = plan.arguments_of(settings)
        checkpoint, source = examine(Settings(str(model)), lambda _: None, False)
        launch = pb.Launch(
            engine="sglang",
            version=wheels.VERSION,
            transport=transport,
            source=source,
            digest=checkpoint.digest(),
            arguments=options.words,
            dtype="bfloat16",
            gpus=[f"GPU-{index}" for index in range(options.ranks // nodes)],
            nodes=nodes,
            node_rank=rank,
        )
        self.ours = engine_for(launch, folder)
        self.env = self.ours.environment(caches.CacheDir(cache_dir))
        self.start = Start(leader_host, 600)

    def daemon_words(self):
        return self.ours.daemon_command(self.start)

    def engine_words(self, *words, program=None):
        written = [*(program or ["sglang", "serve", self.model]), *words]
        return Command.find([*map(str, written)]).attaching(self.ours, self.ours.launch.gpus, False)

    def call(self, function, *arguments):
        return self.wheel.call(function, *arguments, env=self.env)

    def daemon(self):
        return self.call("daemon", self.daemon_words())

    def engine(self, *words, **options):
        return self.call("engine", self.engine_words(*words, **options))

    def attach(self, *unchecked, uid=None):
        words = [*self.engine_words(), *unchecked]
        return self.call("attach", words, os.getuid() if uid is None else uid)

    def serves(self):
        return self.ours.serves()


def await_serving(here, pid):
    def serves():
        assert is_running(pid)
        return here.serves()

    eventually(serves, 300)


def column(daemon, field):
    return [rank[field] for rank in daemon["ranks"]]


def assert_agree(daemon, engine, wheel):
    """On every flag that shapes the weights."""
    table = wheel.call("flags", "engine")
    fields = [table[flag]["field"] for flag in SGLANG.shaping]
    assert {each: engine["parsed"][each] for each in fields} == {
        each: daemon["parsed"][each] for each in fields
    }
