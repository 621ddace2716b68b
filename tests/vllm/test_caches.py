"""What vLLM compiles and tunes goes from keeper to keeper, and from release to release."""

from pathlib import Path

from tests.support.keys import keyed
from tests.support.processes import free_address
from tests.vllm.checkpoints import CASES
from tests.vllm.servers import EAGER
from tests.vllm.test_hooks import LATER
from weightcache.client.attachment import peek
from weightcache.engines.vllm.server import TUNING_VARIABLE
from weightcache.protocol.manifest import DEFAULT_COMPONENT


def test_a_later_vllm_builds_and_its_caches_reach_a_new_replica_with_our_first_releases_tables(
    sites, tmp_path
):
    CASES["bf16-dense"].make(model := tmp_path / "model")
    first, second = (sites(name, tmp_path / name, **keyed()) for name in "ab")
    compiled = Path(first.env["VLLM_CACHE_ROOT"]).parent
    (earlier := compiled / "vllm-tables" / ("0" * 32) / "settings").mkdir(parents=True)
    (earlier / "autotune_configs_dp0_rank0.json").write_text(table := '{"gemm": [0, 3]}')
    (peers := compiled / "sglang/gpu_p2p_access_cache_for_0,1.json").parent.mkdir(exist_ok=True)
    peers.write_text("{}")

    first.add_plugin("later", LATER.format(is_lacking=False))
    built = first.keeper(model, EAGER, f"--status-address={(address := free_address())}").ready()
    assert peek(built.folder, DEFAULT_COMPONENT, 0, 10).fingerprint.traits["engine_version"] == '"9.0.0"'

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
