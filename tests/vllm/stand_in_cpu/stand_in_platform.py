"""A stand-in for a GPU, under which vLLM's official wheel serves on a CPU. Put this folder on PYTHONPATH."""


def name():
    return "stand_in_cpu.StandInPlatform"
