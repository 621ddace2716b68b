"""Real kernels on cached weights, plain and quantized."""

import pytest

from tests.sglang.servers import SMALL, Server
from tests.vllm.checkpoints import CASES

pytestmark = pytest.mark.gpu


@pytest.fixture
def cache_dir(cache):
    """Most of a first start goes to compiling kernels, which these tests share as a node's caches do."""
    return cache.mkdir("compiled")


# SGLang's dense models need CuTe DSL, which a machine with no network may lack.
@pytest.mark.parametrize("case", ["bf16-experts", "fp8-online-experts", "fp8-block-experts"])
def test_an_attached_engine_answers_as_one_from_disk(site, tmp_path, case):
    arguments = [*CASES[case].make(tmp_path), *SMALL]
    keeper = site.keeper(tmp_path, arguments)
    expected = site.from_disk(tmp_path, arguments, Server.answer)
    keeper.ready()
    assert site.server(tmp_path, arguments, ["launch"]).answer() == expected
    assert keeper.hits() == {"hit": 1}
