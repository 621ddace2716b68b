"""What the loader counts, and the keeper's metrics."""

import gc

import pytest
import torch
from prometheus_client.parser import text_string_to_metric_families
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

import weightcache
from tests.support.processes import eventually, free_address, http_get
from tests.support.transports import every_transport
from weightcache.client.lease import tally
from weightcache.protocol.sockets import SocketDir


def scrape(address):
    code, body = http_get(address, "/metrics")
    assert code == 200
    samples = (sample for family in text_string_to_metric_families(body) for sample in family.samples)
    return {
        (
            each.name.removeprefix("weightcache_"),
            each.labels.get("reason") or each.labels.get("stage"),
        ): each.value
        for each in samples
    }


@every_transport
def test_the_loader_reports_exactly_the_exported_bytes(serve, engine, tmp_path, transport):
    save_file({"a": torch.ones(1024), "b": torch.ones(3)}, tmp_path / "model.safetensors")
    user = engine()
    keeper = serve(tmp_path, "--component", f"draft={tmp_path}", transport=transport).ready()
    size = 4096 + 512  # as torch's allocator rounds them
    assert [shard.resident_bytes for shard in keeper.status().shards] == [size, size]
    assert user.run("own = weightcache.attach(mode='copy'); weightcache.external_bytes()") == 0
    assert (
        user.run("both = [weightcache.attach(), weightcache.attach()]; weightcache.external_bytes()") == size
    )
    assert (
        user.run("kept = weightcache.attach(component='draft').tensors['b']; weightcache.external_bytes()")
        == 2 * size
    )
    by_device = user.run("[weightcache.external_bytes(at) for at in ('cpu', 'cuda', 0, 1)]")
    assert by_device == ([2 * size, 0, 0, 0] if transport == "memfd" else [0, 2 * size, 2 * size, 0])
    assert user.run("del both; weightcache.external_bytes()") == size


def test_control_characters_stay_out_of_the_metrics(serve, assorted_file):
    web, text = free_address(), 'a"} 1\nforged 1\x1b[31m'
    keeper = serve(assorted_file, "--http-address", web, "--name", text).ready()
    tally(SocketDir(keeper.folder), "fallback", text)
    with pytest.raises(weightcache.CacheMissError):
        weightcache.attach(keeper.folder, component=text)
    eventually(lambda: {"fallbacks_total", "misses_total"} <= {name for name, _ in scrape(web)})
    lines = http_get(web, "/metrics")[1].removesuffix("\n").split("\n")
    assert all(line.isprintable() and line.startswith(("# ", "weightcache_")) for line in lines)


def test_metrics_count_what_engines_got(serve, small_llama, assorted_file):
    web = free_address()
    keeper = serve(assorted_file, "--http-address", web).ready()
    cache = weightcache.attach(keeper.folder)
    with pytest.raises(weightcache.CacheMissError):
        weightcache.attach(keeper.folder, component="draft")
    weightcache.from_pretrained(AutoModelForCausalLM, small_llama, socket_dir=keeper.folder, fallback=True)
    gc.collect()

    expected = {
        ("ready", None): 1,
        ("stage", "Ready"): 1,
        ("condition", "NoGPU"): 0,
        ("leases", None): 1,
        ("resident_bytes", None): cache.nbytes,
        ("hits_total", None): 1,
        ("misses_total", "NotCached"): 1,
        ("misses_total", "OtherWeights"): 1,
        ("fallbacks_total", "CacheMiss"): 1,
        **{("stage_seconds", each.stage): each.seconds for each in keeper.status().stage_times},
    }
    eventually(lambda: scrape(web).items() >= expected.items())
    assert ("overhead_bytes", None) not in scrape(web)  # nothing has measured it
    assert http_get(web, "/")[0] == 404

    for number in range(100):
        tally(SocketDir(keeper.folder), "fallback", f"Reason{number}")
    tally(SocketDir(keeper.folder), "fallback", 'not "one" word')
    eventually(lambda: sum(each.count for each in keeper.status().tallies) == 105)
    assert len(keeper.status().tallies) == 65
