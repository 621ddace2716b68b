"""With no standby, the next server has done its imports by the time that it is needed."""

import time

import pytest

from tests.sglang.servers import SMALL
from tests.support.processes import eventually
from tests.vllm.checkpoints import CASES
from tests.vllm.servers import await_end

pytestmark = [pytest.mark.long, pytest.mark.timeout(1200)]


def test_a_restart_beside_a_start_from_disk(site, tmp_path):
    """It prints both times, on a GPU too."""
    arguments = [*CASES["bf16-experts"].make(tmp_path), *SMALL]
    site.keeper(tmp_path, arguments).ready()
    from_disk = site.server(tmp_path, arguments)
    from_disk.first_token()
    print(f"A first token {time.monotonic() - from_disk.began:.1f} s after a start from disk")
    expected = from_disk.answer()
    from_disk.kill()

    server = site.server(tmp_path, arguments, ["run"])
    assert server.answer() == expected  # until then, the active server's own children can look like spares
    spares, began = server.await_spare(2), time.monotonic()
    server.schedulers()[0].kill()
    server.first_token()
    print(f"A first token {time.monotonic() - began:.1f} s after a kill of the scheduler")
    assert server.answer() == expected
    assert server.schedulers()[0] in spares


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
