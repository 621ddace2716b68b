"""A release of vLLM is judged by what it has, and not by its number."""

from tests.vllm.checkpoints import CASES
from tests.vllm.servers import EAGER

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
