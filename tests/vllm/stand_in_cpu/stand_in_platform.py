"""A stand-in for a GPU, under which vLLM's official wheel serves on a CPU. Put this folder on PYTHONPATH."""

import gc

# With the usual 700, collections take a fifth of the time of the imports that follow.
gc.set_threshold(50_000)


def name():
    return "stand_in_cpu.StandInPlatform"
