"""What a seal shows. Our kernels run on a GPU, or else in Triton's interpreter."""

import random
import subprocess
import sys
from types import SimpleNamespace

import torch

from tests.vllm.servers import ON_GPU

DEVICE = "cuda" if ON_GPU else "cpu"
BLOCKS, STRIDES = 6, [(64 << 10) + 40, 4096]


def check_checksums():
    from weightcache.engines.vllm.takeover.kv.kernels import Blocks

    offsets, chance = [0, BLOCKS * STRIDES[0] + 800], random.Random(0)
    memory = torch.full([offsets[1] + BLOCKS * STRIDES[1]], 7, dtype=torch.uint8, device=DEVICE)
    buffer = SimpleNamespace(full_view=lambda: memory)
    blocks = Blocks(SimpleNamespace(buffer=buffer, segment_offsets=offsets, segment_strides=STRIDES))
    ids = torch.arange(BLOCKS, device=DEVICE)
    segments = [
        memory[at:][: BLOCKS * size].view(BLOCKS, -1) for at, size in zip(offsets, STRIDES, strict=True)
    ]

    def changed_by_flips(block, segment, places, bit):
        before = blocks.checksums(ids)
        segments[segment][block, places] ^= 1 << bit
        return (blocks.checksums(ids) != before).nonzero().flatten().tolist()

    for segment, size in enumerate(STRIDES):
        # Two signs would cancel in a plain sum.
        for places in ([0], [size - 1], [7, 15], [chance.randrange(size)]):
            block = chance.randrange(BLOCKS)
            assert changed_by_flips(block, segment, places, 7) == [block]

    expected = memory.clone()
    for at, size in zip(offsets, STRIDES, strict=True):
        expected[at + size : at + 2 * size] = 0
    blocks.clear(ids[1:2].clone())
    assert torch.equal(memory, expected)
    assert not len(blocks.checksums(ids[:0]))


def test_any_flipped_bit_changes_its_own_blocks_checksum_alone(site):
    # Triton chooses its interpreter when it is imported.
    subprocess.run([sys.executable, "-m", __spec__.name], env=site.env, check=True)


if __name__ == "__main__":
    check_checksums()
