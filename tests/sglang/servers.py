"""Real keepers and SGLang servers, on a GPU or else with the stand-in for one."""

import os
from pathlib import Path

from tests.support.processes import CLI
from tests.vllm import servers

SMALL = ["--max-total-tokens=2048", "--context-length=256", "--grammar-backend=none"]
# These kernels need neither FlashInfer nor FlashAttention.
_ON_GPU = ["--attention-backend=triton", "--sampling-backend=pytorch", "--mem-fraction-static=0.9"]
_ON_GPU += ["--cuda-graph-max-bs-decode=4", "--cuda-graph-max-bs-prefill=64"]
SMALL += _ON_GPU if servers.ON_GPU else ["--device=cpu", "--disable-overlap-schedule"]


class Server(servers.Server):
    def answer(self, **more):
        """Tokens and their log-probabilities, from no prefix cache."""
        greedy = dict(max_new_tokens=16, temperature=0, ignore_eos=True)
        body = dict(input_ids=[*range(100, 132)], sampling_params=greedy, return_logprob=True, **more)
        reply = self.until(lambda: self.post("/generate", dict(body, cache_salt=os.urandom(8).hex())))
        return reply["meta_info"]["output_token_logprobs"]

    def schedulers(self):
        return [each for each in self.tree() if "sglang::scheduler" in "".join(each.cmdline())]


class Site(servers.Site):
    stand_in = Path(__file__).with_name("stand_in_cpu")

    def keeper(self, model, arguments, *flags):
        return super().keeper(model, arguments, *flags, engine="sglang")

    def server(self, model, arguments, through=(), program=("sglang", "serve")):
        ours = [*CLI, *through, "--"] if through else []
        return self.start(Server, [*ours, *program, f"--model-path={model}", *arguments])
