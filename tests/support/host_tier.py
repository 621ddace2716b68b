"""The host tier with no GPU: the CPU stands in for it, and the hooks make real private copies there."""

from contextlib import contextmanager
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from weightcache.client import attachment


@contextmanager
def cpu_standing_in_for_gpu():
    """What is attached meanwhile is a host-tier shard that runs on the CPU."""
    map_shard = attachment.map_shard

    def as_host_tier(reply, *arguments):
        reply.manifest.runs_on = "cpu"
        return map_shard(reply, *arguments)

    with mock.patch.object(attachment, "map_shard", as_host_tier):
        yield


class NoSharedOperands(TorchDispatchMode):
    """Fails an operation on a weight that was not moved, as a GPU would."""

    def __init__(self, *caches):
        super().__init__()
        self.caches = caches

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation is not torch.ops.aten.copy_.default:
            tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
            assert not any(cache.holds(each) for cache in self.caches for each in tensors), operation
        return operation(*args, **(kwargs or {}))


def is_on_host(model, cache):
    return all(map(cache.holds, model.parameters()))


def mappings_of(cache):
    """The fields of /proc/self/smaps for each segment, with its permissions."""
    found, starts, fields = [], {f"{each.data_ptr():x}" for each in cache.segments}, {}
    with open("/proc/self/smaps") as lines:
        for first, second, *_ in ([*line.split(), ""] for line in lines):
            if first.endswith(":"):
                fields[first[:-1]] = second
            else:
                fields = {"permissions": second}
                found += [fields] * (first.partition("-")[0] in starts)
    return found
