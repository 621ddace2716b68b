"""Real kernels on cached weights, in each format."""

import pytest

from tests.sglang.servers import SMALL, Server
from tests.vllm.checkpoints import CASES

pytestmark = pytest.mark.gpu

FORMATS = ["bf16", "fp8-online", "fp8-tensor", "fp8-block", "awq", "ct-fp8", "ct-w4a16"]


@pytest.fixture
def cache_dir(cache):
    """Most of a first start goes to compiling kernels, which these tests share as a node's caches do."""
    return cache.mkdir("compiled")


@pytest.mark.parametrize("kind", ["dense", "experts"])
@pytest.mark.parametrize("layout", FORMATS)
def test_an_attached_engine_answers_as_one_from_disk(site, tmp_path, layout, kind):
    arguments = [*CASES[f"{layout}-{kind}"].make(tmp_path), *SMALL]
    keeper = site.keeper(tmp_path, arguments)
    expected = site.from_disk(tmp_path, arguments, Server.answer)
    keeper.ready()
    assert site.server(tmp_path, arguments, ["launch"]).answer() == expected
    assert keeper.hits() == {"hit": 1}
