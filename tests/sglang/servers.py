"""Real keepers and SGLang servers, on a GPU or else with the stand-in for one."""

import json
import os
import shutil
from contextlib import suppress
from pathlib import Path

import psutil

from tests.support.processes import CLI, http_get
from tests.vllm import servers
from tools.sandbox import ROOT
from weightcache.engines.dialect import INTERCEPT_VARIABLE, TRIPPED
from weightcache.engines.sglang.flags import SGLANG

LOCAL = dict(SGLANG_HOST_IP="127.0.0.1", SGLANG_CPU_OMP_THREADS_BIND="0|0|0|0")
# These kernels need neither FlashInfer nor FlashAttention.
PORTABLE = ["--attention-backend=triton", "--sampling-backend=pytorch", "--grammar-backend=none"]
_ON_GPU = [*PORTABLE, "--mem-fraction-static=0.9"]
_ON_GPU += ["--cuda-graph-max-bs-decode=4", "--cuda-graph-max-bs-prefill=64"]
_ON_CPU = ["--device=cpu", "--disable-overlap-schedule", "--grammar-backend=none"]
_ON_CPU += ["--sleep-on-idle"]  # or each scheduler takes a whole core while its test waits for another
SMALL = ["--max-total-tokens=2048", "--context-length=256", *(_ON_GPU if servers.ON_GPU else _ON_CPU)]


class Server(servers.Server):
    def answer(self, **more):
        """Tokens and their log-probabilities, from no prefix cache."""
        greedy = dict(max_new_tokens=16, temperature=0, ignore_eos=True)
        body = dict(input_ids=[*range(100, 132)], sampling_params=greedy, return_logprob=True, **more)
        reply = self.until(lambda: self.post("/generate", dict(body, cache_salt=os.urandom(8).hex())))
        return reply["meta_info"]["output_token_logprobs"]

    def first_token(self):
        """It asks again at once while a server that has crashed still answers."""
        body = dict(input_ids=[*range(200, 232)], sampling_params=dict(max_new_tokens=1, temperature=0))
        self.until(lambda: any(self.post("/generate", body) for _ in range(10)))

    def capacity(self):
        return json.loads(http_get(self.address, "/server_info")[1])["max_total_num_tokens"]

    def schedulers(self):
        """The oldest first. A spare's has no such title before its turn."""
        return self._with("sglang::scheduler")

    def await_spare(self, children):
        """Gives that many children of the next server, once they have imported SGLang and wait."""

        def waiting():
            found = [each for each in self._with("spawn_main") if _has_imported(each) and _is_idle(each)]
            return found if len(found) == children else None

        return self.until(waiting)

    def await_standby(self, count=1):
        self.until(lambda: self.log.count("A standby is ready") == count)

    def _with(self, words):
        found = []
        for each in self.tree():
            with suppress(psutil.NoSuchProcess):
                found += [(each.create_time(), each.pid, each)] * (words in "".join(each.cmdline()))
        return [each for *_, each in sorted(found)]


def bytes_per_token(model):
    """Of keys and values in bfloat16."""
    config = json.loads((model / "config.json").read_text())
    head = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    return 4 * config["num_hidden_layers"] * config["num_key_value_heads"] * head


def _has_imported(process):
    return any("libtriton" in each.path for each in process.memory_maps())


def _is_idle(process):
    return process.cpu_percent(0.5) == 0 and process.status() == psutil.STATUS_SLEEPING


class Site(servers.Site):
    stand_in = Path(__file__).with_name("stand_in_cpu")

    def add_plugin(self, name, source):
        super().add_plugin(name, source)
        points = self.folder / "records" / f"{name}-1.dist-info" / "entry_points.txt"
        points.write_text(f"[sglang.srt.plugins]\n{name} = {name}:register\n")

    def keeper(self, model, arguments, *flags):
        return super().keeper(model, arguments, *flags, engine="sglang")

    def hide_commands(self, through):
        """tests/unit/test_launch.py holds admission to these variables."""
        (hook := self.folder / "hook").mkdir()
        shutil.copy(ROOT / "deploy/image/sitecustomize.py", hook)
        plan = {"starts": SGLANG.starts, "through": f"-m weightcache_daemon {' '.join(through)} --"}
        self.env |= {INTERCEPT_VARIABLE: json.dumps(plan), SGLANG.tripwire: TRIPPED}
        self.env["PYTHONPATH"] = f"{hook}:{self.env['PYTHONPATH']}"

    def script(self, line):
        """An image's entrypoint, as the `program` of a server."""
        (path := self.folder / "start.sh").write_text(f'{line} "$@"\n')
        return ["sh", path]

    def server(self, model, arguments, through=(), program=("sglang", "serve")):
        ours = [*CLI, *through, "--"] if through else []
        return self.start(Server, [*ours, *program, f"--model-path={model}", *arguments])
