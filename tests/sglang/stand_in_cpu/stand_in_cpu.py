"""Has SGLang run its plain torch code, as the wheel has no kernels for a CPU."""


def choose():
    return "stand_in_platform.StandInForGpu"
