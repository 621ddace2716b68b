"""A release of vLLM is judged by what it has, and not by its number."""

import pytest

from tests.vllm.checkpoints import CASES
from tests.vllm.servers import EAGER
from weightcache.engines.vllm import hooks

# A plugin that makes the installed vLLM look like a later release.
LATER = """
import vllm
from vllm.model_executor.layers import rotary_embedding

def register():
    vllm.__version__ = "9.0.0"
    if {is_lacking}:
        del rotary_embedding._ROPE_DICT
"""


def test_a_missing_hook_is_named(site, tmp_path):
    site.add_plugin("later", LATER.format(is_lacking=True))
    log = site.keeper(tmp_path, [*CASES["bf16-dense"].make(tmp_path), *EAGER]).failure()
    assert "has no vllm.model_executor.layers.rotary_embedding:_ROPE_DICT" in log.splitlines()[-1]


@pytest.mark.parametrize(
    ("lost", "in_rank"),
    [
        ("vllm.v1.core.block_pool.BlockPool.evict_blocks", False),
        ("vllm.v1.worker.extensible_kv_cache.ExtensibleKVCache.blocks_within", True),
    ],
)
def test_a_release_that_lacks_what_a_rollout_uses_lends_nothing(monkeypatch, lost, in_rank):
    assert hooks.allow_rollouts(in_rank)
    monkeypatch.delattr(lost)
    hooks.hook.cache_clear()
    assert not hooks.allow_rollouts(in_rank)
    assert hooks.allow_rollouts(not in_rank)
