"""What the tests of tuning, warm-up and clean-up share."""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file

from tests.support.pauses import python_path

FUNCTIONS = Path(__file__).with_name("warm_ups.py")


def stand_in(**variables):
    """The environment of a process that uses the stand-in for FlashInfer."""
    return {"PYTHONPATH": python_path(Path(__file__).with_name("stand_in_flashinfer")), **variables}


def warm_up(name):
    return "--warmup", f"{FUNCTIONS}:{name}"


def calls(folder):
    """What the warm-up functions have recorded there."""
    log = folder / "calls"
    return [json.loads(line) for line in log.read_text().splitlines()] if log.exists() else []


def save_layers(path, *shapes):
    """Linear layers in bf16, of which the first has a bias."""
    generator = torch.Generator().manual_seed(0)
    shapes = {"0.bias": shapes[0][:1], **{f"{at}.weight": shape for at, shape in enumerate(shapes)}}
    save_file(
        {name: torch.randn(shape, generator=generator).bfloat16() for name, shape in shapes.items()}, path
    )
    return path


def verdicts(status):
    return {each.type: (each.status, each.reason) for each in status.conditions}


def last_line(done):
    """Of a keeper that has failed. A traceback may come before it."""
    assert done.returncode == 1
    return done.stderr.splitlines()[-1]
