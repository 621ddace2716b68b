"""A stand-in for FlashInfer, which needs a GPU. tests/gpu runs the real one.

Like the real one, it keys entries by exact shapes, ignores another environment's table, and says nothing when
every tactic fails. STAND_IN_GPU names its GPU, and STAND_IN_FAULT is `silent`, `hang`, `crash` or
`import`.
"""

import os

import torch

from flashinfer.autotuner import AutoTuner

if os.environ.get("STAND_IN_FAULT") == "import":
    raise ImportError("libcudart is missing")


class Runner:
    def forward(self, inputs, tactic):
        a, b, bias, _, out, _ = inputs
        out.copy_(torch.nn.functional.linear(a, b.t(), bias))


def mm_bf16(a, b, bias=None, backend=None):
    inputs = [a, b, bias, False, a.new_empty(a.shape[0], b.shape[1]), None]
    runner, tactic = AutoTuner.get().choose_one("bf16_gemm", [Runner()], None, inputs)
    runner.forward(inputs, tactic=tactic)
    return inputs[4]
