"""With no standby, the next server has done its imports by the time that it is needed."""

import pytest

from tests.sglang.servers import SMALL
from tests.support.processes import eventually
from tests.vllm.checkpoints import CASES
from tests.vllm.servers import await_end

pytestmark = [pytest.mark.long, pytest.mark.timeout(1200)]


@pytest.mark.parametrize("layout", ["--dp=2", "--tp=2 --attn-dp-size=2", "--tokenizer-worker-num=2"])
def test_a_spare_does_not_clash_with_the_active_server(site, tmp_path, layout):
    arguments = [*CASES["bf16-experts"].make(tmp_path), *SMALL, *layout.split()]
    site.keeper(tmp_path, arguments).ready()
    server = site.server(tmp_path, arguments, ["run"])
    expected = server.answer()
    eventually(lambda: len(server.tree()[0].children()) == 2, 120)
    spare = max(server.tree()[0].children(), key=lambda each: each.create_time()).children()[0]
    server.until(lambda: spare.cpu_times().user > 1 and spare.cpu_percent(2) == 0)
    schedulers = server.schedulers()
    schedulers[0].kill()
    await_end(schedulers)
    assert server.answer() == expected
    assert spare in server.schedulers()[0].parents()
    assert "The standby ended" not in server.log
