"""Today's builder, on the tuning tables that vLLM's own daemon left under 0.1.0."""

from pathlib import Path

from weightcache.engines.base import BuilderStart, Recipe
from weightcache.engines.registry import SERVERS
from weightcache.tuning import caches

VARIABLE = "VLLM_FLASHINFER_AUTOTUNE_CACHE_DIR"


def test_they_reach_the_folder_that_vllm_is_given_and_replace_no_newer_one(cache_dir, tmp_path, monkeypatch):
    monkeypatch.delenv(VARIABLE, raising=False)
    caches.point_at(folder := caches.CacheDir(cache_dir))
    stored = folder.compiled / caches.software_key() / f"vllm-tables/{'0' * 32}/hash/autotune_configs.json"
    stored.parent.mkdir(parents=True)
    stored.write_text('{"gemm": 1}')

    def table_at_a_start():
        start = BuilderStart(Recipe("/model", None, [], []), tmp_path, tmp_path / "http", True, 1, 0, "")
        return Path(SERVERS["vllm"].building(start).environment[VARIABLE], "hash/autotune_configs.json")

    assert table_at_a_start().read_text() == stored.read_text() == '{"gemm": 1}'
    table_at_a_start().write_text('{"gemm": 2}')
    assert table_at_a_start().read_text() == '{"gemm": 2}'
