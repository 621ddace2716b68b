"""Another release of vLLM starts beside the one that built the cache, and shares its tensors."""

import re

import pytest

from tests.vllm.architectures import deep_model
from tests.vllm.checkpoints import Case
from tests.vllm.servers import EAGER, EARLIER
from tests.vllm.test_hooks import LATER
from tests.vllm.test_rollout import (
    FLAGS,
    FORK,
    LAUNCH,
    STANDBY,
    crash_core,
    size_after_growth,
    steady_requests,
)

pytestmark = [pytest.mark.timeout(1200), pytest.mark.alone]


def own_mib(server):
    return float(re.search(r"kept (\S+) MiB of its own", server.log)[1])


@pytest.mark.long
def test_an_upgrade_on_a_full_gpu_and_its_undo_fail_no_request(site, tmp_path):
    if not EARLIER.exists():
        pytest.skip("needs the earlier release of vLLM, which `make earlier-vllm` installs")
    Case(deep_model).make(tmp_path)
    expected = site.from_disk(tmp_path, FLAGS)
    site.share_a_stand_in_gpu()
    with site.with_release(EARLIER):
        keeper = site.keeper(tmp_path, [*FLAGS, *(each for each in EAGER if "memory" in each)]).ready()
        old = site.server(tmp_path, FLAGS, FORK)
    before, full = old.answer(), int(re.search(r"Extended KV cache to (\d+)", old.log)[1])
    keeper.until(lambda: keeper.status().has_lender)

    with steady_requests(old):
        new = site.server(tmp_path, FLAGS, STANDBY)
        assert new.answer() == expected
    assert "engine_version: wanted" in new.log
    assert own_mib(new) < 0.1
    with steady_requests(new):
        old.process.terminate()
        assert size_after_growth(new) >= 0.99 * full
        new.await_standby()
        crash_core(new)
    assert new.answer() == expected  # with no load, as a batch rounds otherwise
    with steady_requests(new):
        with site.with_release(EARLIER):
            undone = site.server(tmp_path, FLAGS, LAUNCH)
        assert undone.answer() == before
    assert "from disk" not in undone.log


@pytest.mark.long
def test_another_release_misses_with_another_dtype_or_with_no_files_to_read(site, tmp_path):
    Case(deep_model).make(tmp_path)
    site.keeper(tmp_path, EAGER).ready()
    site.add_plugin("later", LATER.format(is_lacking=False))
    log = site.server(tmp_path, [*EAGER, "--dtype=float32"], LAUNCH).failure()
    assert "dtype: wanted float32, cached bfloat16" in log
    (tmp_path / "model.safetensors").unlink()
    log = site.server(tmp_path, EAGER, LAUNCH).failure()
    assert re.search(r"wanted 9\.0\.0, cached \S+, and a load beside the cache has failed: .*weights", log)
