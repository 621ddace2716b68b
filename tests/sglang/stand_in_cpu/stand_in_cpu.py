"""Has SGLang run its plain torch code, as the wheel has no kernels for a CPU."""

import gc

# With the usual 700, collections take a fifth of the time of the imports that follow.
gc.set_threshold(50_000)


def choose():
    return "stand_in_platform.StandInForGpu"
