"""A model's speed on attached weights and on private ones, in turns."""

import time
from collections import defaultdict

import torch

import weightcache

CASES = {
    "decode": "Generating one token",
    "prefill": "A forward pass of 2,048 tokens",
    "graph1": "Linear layers as a CUDA graph, 1 token",
    "graph64": "Linear layers as a CUDA graph, 64 tokens",
}
ROWS = {
    f"{case}_{kind}_ms": f"{label}, {kind} (ms)"
    for case, label in CASES.items()
    for kind in ("attached", "private")
}
NEW_TOKENS = 16


def attached_and_private(socket_dir, runs):
    return _compare({"attached": _model(socket_dir), "private": _model(socket_dir, "copy")}, runs)


def _model(socket_dir, mode="share"):
    from transformers import AutoModelForCausalLM

    return weightcache.from_pretrained(AutoModelForCausalLM, socket_dir=socket_dir, mode=mode)


@torch.no_grad()
def _compare(models, runs):
    steps = {kind: _steps(model) for kind, model in models.items()}
    samples = defaultdict(list)
    for run in range(runs + 1):
        for case in CASES:
            for kind in sorted(models, reverse=bool(run % 2)):  # neither always has the warmer GPU
                step, count = steps[kind][case]
                torch.cuda.synchronize()
                start = time.perf_counter()
                step()
                torch.cuda.synchronize()
                if run:
                    samples[f"{case}_{kind}_ms"].append((time.perf_counter() - start) * 1e3 / count)
    return dict(samples)


def _steps(model):
    """Each with how many times it does what is reported."""
    tokens = torch.arange(100, 2148, device="cuda")[None]
    lengths = dict(min_new_tokens=NEW_TOKENS, max_new_tokens=NEW_TOKENS)
    return {
        "decode": (lambda: model.generate(tokens[:, :1], do_sample=False, **lengths), NEW_TOKENS),
        "prefill": (lambda: model(tokens, logits_to_keep=1), 1),
        "graph1": _replays(model, 1),
        "graph64": _replays(model, 64),
    }


def _replays(model, count, times=10):
    """The kernels' own time, with no Python between them."""
    layers = [each for each in model.modules() if isinstance(each, torch.nn.Linear)]
    widths = {layer.in_features for layer in layers}
    rows = {width: torch.randn(count, width, dtype=torch.bfloat16, device="cuda") for width in widths}

    def run():
        for layer in layers:
            layer(rows[layer.in_features])

    run()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        run()

    def replay(inputs=rows):  # the graph reads them
        for _ in range(times):
            graph.replay()

    return replay, times
