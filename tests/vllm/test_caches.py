"""What vLLM compiles and tunes goes from keeper to keeper, and from release to release."""

from pathlib import Path

from tests.support.keys import keyed
from tests.support.processes import free_address
from tests.vllm.checkpoints import CASES
from tests.vllm.servers import EAGER
from weightcache.engines.vllm.server import TUNING_VARIABLE


def test_tables_of_the_first_release_and_all_else_in_the_caches_reach_a_new_replica(sites, tmp_path):
    CASES["bf16-dense"].make(model := tmp_path / "model")
    first, second = (sites(name, tmp_path / name, **keyed()) for name in "ab")
    compiled = Path(first.env["VLLM_CACHE_ROOT"]).parent
    (earlier := compiled / "vllm-tables" / ("0" * 32) / "settings").mkdir(parents=True)
    (earlier / "autotune_configs_dp0_rank0.json").write_text(table := '{"gemm": [0, 3]}')
    (peers := compiled / "sglang/gpu_p2p_access_cache_for_0,1.json").parent.mkdir(exist_ok=True)
    peers.write_text("{}")

    first.keeper(model, EAGER, f"--status-address={(address := free_address())}").ready()
    keeper = second.keeper(model, EAGER, f"--seed-from={address}")
    keeper.until(lambda: f"Seeded the compile and tuning caches from {address}" in keeper.log)
    for site in (first, second):
        assert (
            Path(site.env[TUNING_VARIABLE], "settings/autotune_configs_dp0_rank0.json").read_text() == table
        )
    infos = [
        sorted(at.name for at in Path(site.env["VLLM_CACHE_ROOT"]).glob("modelinfos/*"))
        for site in (first, second)
    ]
    assert infos[0] == infos[1] != []
    assert [*(tmp_path / "b").rglob(peers.name)] == []
