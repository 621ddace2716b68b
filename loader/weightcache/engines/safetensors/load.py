"""The checkpoint's tensors as they are stored. Needs no torch."""

import math

from weightcache.engines.stored.job import Extent, Job, View, Weights, matching
from weightcache.protocol.fingerprint import Traits


def load(job: Job) -> Weights:
    checkpoint = job.checkpoint
    checkpoint.check_as_stored()
    writable = matching(job.choices.writable, [tensor.name for tensor in checkpoint.tensors])
    extents = []
    for tensor in checkpoint.tensors:
        sizes = [max(size, 1) for size in tensor.shape]
        strides = tuple(math.prod(sizes[axis + 1 :]) for axis in range(len(sizes)))
        view = View(tensor.name, tensor.dtype, tensor.shape, strides)
        extents.append(Extent(checkpoint.span(tensor), (view,), tensor.name in writable))
    return Weights(tuple(extents), Traits())
