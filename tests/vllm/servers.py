"""Real keepers and vLLM servers, on a GPU or else with the stand-in for one."""

import json
import os
import re
import subprocess
import sys
import time
from contextlib import ExitStack, closing, suppress
from http.client import HTTPConnection
from pathlib import Path
from unittest import mock

import psutil
import torch

from image.packages import add_entry_points
from tests.support.processes import CLI, eventually, free_address, http_get, status_at
from weightcache.engines.vllm.server import TUNING_VARIABLE, tuning_folder
from weightcache.protocol.sockets import SocketDir
from weightcache.tuning import caches

ON_GPU = torch.cuda.is_available()
# Many of these fit on one GPU, and none measures its free memory.
SMALL = ["--max-model-len=256", "--max-num-seqs=4", "--max-num-batched-tokens=512"]
SMALL += ["--kv-cache-memory-bytes=100000000", "--gpu-memory-utilization=0.04"]
EAGER = [*SMALL, "--enforce-eager"]
# With this, vLLM sizes its KV cache last, which a CPU does on a stand-in.
EXTENSIBLE = [each for each in EAGER if not each.startswith("--kv-cache")]
EARLIER = Path(__file__).parents[2] / "build/earlier-vllm"
_LOOPBACK = dict(
    VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo", VLLM_NO_USAGE_STATS="1", HF_HUB_OFFLINE="1"
)
# Even an eager vLLM compiles parts of its sampler, which takes a CPU longer than all the rest of a test.
_ON_CPU = dict(VLLM_CPU_OMP_THREADS_BIND="nobind", OMP_NUM_THREADS="1", TORCHDYNAMO_DISABLE="1")
_ON_CPU["TRITON_INTERPRET"] = "1"  # for our own kernels
_SECONDS = 560


class Process:
    def __init__(self, command, log, env):
        self.began, self._log = time.monotonic(), log
        with log.open("wb") as output:
            self.process = subprocess.Popen([*map(str, command)], stdout=output, stderr=output, env=env)

    @property
    def log(self):
        return self._log.read_text(errors="replace")

    def tree(self):
        with suppress(psutil.NoSuchProcess):
            return [top := psutil.Process(self.process.pid), *top.children(recursive=True)]
        return []

    def until(self, check):
        def look():
            assert self.process.poll() is None, f"it exited:\n{self.log[-6000:]}"
            return check()

        return eventually(look, _SECONDS)

    def failure(self):
        """The log of a process that is to fail."""
        assert self.process.wait(_SECONDS) != 0, self.log
        return self.log

    def kill(self):
        """With all its descendants, as a container's end would."""
        tree = self.tree() if self.process.poll() is None else []
        for each in tree:
            with suppress(psutil.NoSuchProcess):
                each.kill()
        self.process.wait()
        await_end(tree)


class Keeper(Process):
    def __init__(self, command, log, env):
        super().__init__(command, log, env)
        self.folder = SocketDir(Path(env["WEIGHTCACHE_SOCKET_DIR"]))

    def status(self):
        return status_at(self.folder.path)

    def ready(self):
        self.until(lambda: "Ready after" in self.log)
        return self

    def hits(self):
        return {each.result: each.count for each in self.status().tallies}


class Server(Process):
    def __init__(self, command, log, env):
        self.address = free_address()
        super().__init__(
            [*command, "--host=127.0.0.1", f"--port={self.address.rpartition(':')[2]}"], log, env
        )

    def post(self, path, body, parse=json.loads, **headers):
        """None while it cannot answer."""
        with suppress(OSError), closing(HTTPConnection(self.address, timeout=_SECONDS)) as connection:
            connection.request(
                "POST", path, json.dumps(body), {"Content-Type": "application/json", **headers}
            )
            reply = connection.getresponse()
            content = reply.read()
            assert reply.status == 200 or reply.status >= 500, content
            return parse(content) if reply.status == 200 else None

    def complete(self, tokens, prompt=range(100, 132), **more):
        body = dict(prompt=list(prompt), max_tokens=tokens, temperature=0, ignore_eos=True, **more)
        return self.until(lambda: self.post("/v1/completions", body))

    def answer(self, **more):
        """Tokens and their log-probabilities, from no prefix cache."""
        asked = dict(logprobs=0, return_token_ids=True, cache_salt=os.urandom(8).hex(), **more)
        (choice,) = self.complete(24, **asked)["choices"]
        return choice["token_ids"], choice["logprobs"]["token_logprobs"]

    def pid_of(self, name):
        return int(re.findall(rf"\({name}\w* pid=(\d+)\)", self.log)[-1])

    def living(self, name="EngineCore"):
        """The processes that have logged under a name, the oldest first."""
        alive = {each.pid: each for each in self.tree()}
        logged = dict.fromkeys(map(int, re.findall(rf"\({name}\w* pid=(\d+)\)", self.log)))
        return [alive[pid] for pid in logged if pid in alive]

    def metric(self, name):
        samples = re.findall(rf"^{name}\b\S* (\S+)$", http_get(self.address, "/metrics")[1], re.MULTILINE)
        return sum(map(float, samples))

    def await_standby(self):
        self.until(lambda: self.metric("weightcache_standby_ready"))


class Site(ExitStack):
    """One machine's keeper and engines. All share one set of compile caches, those from disk too."""

    stand_in = Path(__file__).with_name("stand_in_cpu")

    def __init__(self, folder, cache_dir, **env):
        super().__init__()
        self.folder, self._count = folder, 0
        (records := folder / "records").mkdir(parents=True)
        add_entry_points(records)
        stand_in = [] if ON_GPU else [self.stand_in]
        path = os.pathsep.join(map(str, [*stand_in, *filter(None, sys.path), records]))
        with mock.patch.dict(os.environ, _LOOPBACK | ({} if ON_GPU else _ON_CPU)):
            caches.point_at(caches.CacheDir(cache_dir))
            os.environ[TUNING_VARIABLE] = str(tuning_folder())
            self.env = os.environ | dict(
                PYTHONPATH=path,
                PATH=os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]]),
                WEIGHTCACHE_SOCKET_DIR=str(folder / "s"),
                WEIGHTCACHE_CACHE_DIR=str(cache_dir),
                **env,
            )

    def add_plugin(self, name, source):
        """For the vLLMs that start from now on. `source` defines `register`."""
        (folder := self.folder / "records" / f"{name}-1.dist-info").mkdir()
        (folder / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n")
        (folder / "entry_points.txt").write_text(f"[vllm.general_plugins]\n{name} = {name}:register\n")
        folder.with_name(f"{name}.py").write_text(source)

    def with_release(self, folder):
        """Within it, processes take vLLM from a folder that pip has filled."""
        return mock.patch.dict(self.env, PYTHONPATH=os.pathsep.join([str(folder), self.env["PYTHONPATH"]]))

    def share_a_stand_in_gpu(self, is_tight=False):
        """On a tight one, another process holds most, and half of a KV cache is too little for a core."""
        self.env["STAND_IN_GPU"] = name = str(self.folder).replace("/", "-")
        if is_tight:
            self.env["STAND_IN_TIGHT"] = "1"
            self.enter_context(open(os.memfd_create(f"stand-in-kv{name}-0"), "wb")).truncate(53 << 20)  # noqa: SIM115

    def start(self, kind, command):
        self._count += 1
        started = kind(command, self.folder / f"{self._count}.log", self.env)
        self.callback(started.kill)
        return started

    def keeper(self, model, arguments, *flags, engine="vllm"):
        given = [f"--engine-arg={each}" for each in arguments]
        return self.start(Keeper, [*CLI, "serve", model, f"--engine={engine}", *given, *flags])

    def server(self, model, arguments, through=()):
        """`through` is a command of ours, with its flags."""
        return self.start(
            Server, [*([*CLI, *through, "--"] if through else []), "vllm", "serve", model, *arguments]
        )

    def from_disk(self, model, arguments, ask=Server.answer):
        with mock.patch.dict(self.env, VLLM_WORKER_MULTIPROC_METHOD="fork"):  # only to start sooner
            server = self.server(model, arguments)
        answer = ask(server)
        server.kill()
        return answer


def await_end(processes):
    def has_ended(process):
        with suppress(psutil.NoSuchProcess):
            return process.status() == psutil.STATUS_ZOMBIE and process.num_threads() == 1
        return True

    eventually(lambda: all(map(has_ended, processes)))
