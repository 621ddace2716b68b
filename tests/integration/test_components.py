"""A draft beside its target, and a model over two ranks."""

import json
import signal
from functools import partial

import pytest
import torch
from transformers import AutoModelForCausalLM

import weightcache
from tests.support.models import PROMPT, greedy, save_small_llama
from tests.support.pauses import python_path
from tests.support.processes import Keeper, cli
from tests.support.transports import IPC, VMM
from tests.support.tuning import calls, warm_up
from tools.sandbox import ROOT

RANK = """
    import json, torch.distributed as dist
    from transformers import AutoModelForCausalLM
    from transformers.distributed import DistributedConfig
    from tests.support.host_tier import cpu_standing_in_for_gpu, is_on_host
    from tests.support.models import PROMPT, greedy

    def load(model, **options):
        config = DistributedConfig(tp_size=2)
        return weightcache.from_pretrained(AutoModelForCausalLM, model, distributed_config=config, **options)

    def compare_the_host_tier_with(resident):
        with cpu_standing_in_for_gpu():
            model = weightcache.from_pretrained(AutoModelForCausalLM, distributed_config={"tp_size": 2})
        cache = weightcache.attachment_of(model)
        same = model(PROMPT).logits.equal(resident(PROMPT).logits) and greedy(model) == greedy(resident)
        return [same, is_on_host(model, cache), cache.moved_bytes > 0]
"""


@pytest.fixture(scope="module")
def draft(tmp_path_factory):
    """Of the target's very shapes."""
    return save_small_llama(tmp_path_factory.mktemp("draft"), seed=1)


@pytest.fixture(scope="module")
def keeper(small_llama, draft, tmp_path_factory):
    flags = "--device", "cpu", "--component", f"draft={draft}", "--dtype", "draft=bfloat16"
    with Keeper(small_llama, tmp_path_factory.mktemp("s"), *flags) as keeper:
        yield keeper.ready()


@pytest.fixture
def load(keeper):
    return partial(weightcache.from_pretrained, AutoModelForCausalLM, socket_dir=keeper.folder)


def assert_plan_is_near(shards, arguments, doubt, most=1.01):
    found = json.loads(cli("plan", *arguments, "--gpu-memory=24GiB", "--json").stdout)
    (component,) = found["components"]
    assert (component["estimated"], component["ranks"]) == (True, len(shards))
    assert doubt in found["notes"][0]
    assert all(0.99 <= component["bytes_per_rank"] / shard.resident_bytes <= most for shard in shards)


@pytest.mark.xdist_group("one draft")
class TestADraft:
    def test_has_its_own_weights_and_fingerprint(self, load, small_llama, draft):
        target, helper = load(small_llama), load(draft, component="draft", dtype="bfloat16")
        assert greedy(helper) == greedy(AutoModelForCausalLM.from_pretrained(draft, dtype="bfloat16"))
        assert greedy(target, assistant_model=helper) == greedy(
            AutoModelForCausalLM.from_pretrained(small_llama)
        )
        first, second = (weightcache.attachment_of(each).traits for each in (target, helper))
        assert (first.dtype, second.dtype, first.digest == second.digest) == ("float32", "bfloat16", False)

    def test_is_never_answered_with_the_target(self, load, small_llama, draft):
        for model, component in ((draft, "model"), (small_llama, "draft")):
            with pytest.raises(weightcache.CacheMissError, match="digest: wanted"):
                load(model, component=component)

    def test_is_not_given_in_another_dtype_than_a_disk_load_would_have(self, load, draft):
        with pytest.raises(weightcache.CacheMissError, match=r"dtype: wanted float32, cached bfloat16$"):
            load(draft, component="draft")

    def test_loads_from_disk_if_it_is_not_cached(self, load, small_llama, draft):
        target, helper = load(small_llama, fallback=True), load(draft, component="second", fallback=True)
        assert weightcache.attachment_of(target).holds(target.lm_head.weight)
        assert weightcache.attachment_of(helper) is None
        assert torch.equal(helper.lm_head.weight, AutoModelForCausalLM.from_pretrained(draft).lm_head.weight)

    def test_is_near_the_plans_estimate_as_its_target_is(self, keeper, small_llama, draft):
        target, helper = keeper.status().shards
        assert_plan_is_near([target], [small_llama], "may tie, drop or add")
        assert_plan_is_near([helper], [draft, "--dtype=bfloat16"], "cast to bfloat16")


class Ranks(list):
    def __init__(self, engine, store, env):
        super().__init__(engine(RANK, env={"GLOO_SOCKET_IFNAME": "lo", **env}) for _ in range(2))
        for rank, each in enumerate(self):  # NCCL refuses two ranks on one GPU
            each.begin(
                f"dist.init_process_group('cpu:gloo,cuda:gloo', 'file://{store}', rank={rank}, world_size=2)"
            )
        assert [each.result() for each in self] == [None, None]

    def run(self, code):
        return [each.result() for each in [each.begin(code) for each in self]]


def test_two_ranks_give_the_output_of_one_to_a_warm_up_and_to_an_engine(serve, engine, tmp_path):
    folder = save_small_llama(tmp_path / "model")
    env = {"WARM_UP_FOLDER": str(tmp_path), "PYTHONPATH": python_path(ROOT)}
    start = partial(serve, folder, "--tensor-parallel", 2, *warm_up("generate"), env=env)
    keeper = start()
    ranks = Ranks(engine, tmp_path / "store", {"CUDA_VISIBLE_DEVICES": ""})
    keeper.ready()
    whole = AutoModelForCausalLM.from_pretrained(folder)
    assert sorted(calls(tmp_path), key=str) == [
        {"shard": ["model", rank], "tokens": greedy(whole)} for rank in (0, 1)
    ]
    assert ranks.run(f"model = load('{folder}'); greedy(model)") == [greedy(whole)] * 2
    for logits in ranks.run("model(PROMPT).logits.tolist()"):
        torch.testing.assert_close(torch.tensor(logits), whole(PROMPT).logits)
    assert ranks.run("all(map(weightcache.attachment_of(model).holds, model.parameters()))") == [True, True]
    assert_sharded(keeper, whole)
    # This model's embedding is sharded too.
    assert_plan_is_near(keeper.status().shards, [folder, "--tensor-parallel=2"], "split over 2 ranks", 1.2)
    assert ranks.run("compare_the_host_tier_with(model)") == [[True] * 3] * 2

    with pytest.raises(weightcache.CacheMissError, match="tensor_parallel_size: wanted 1, cached 2"):
        weightcache.from_pretrained(AutoModelForCausalLM, folder, socket_dir=keeper.folder)

    before = [shard.key for shard in keeper.status().shards]
    keeper.stop(signal.SIGKILL)
    keeper = start().ready()
    assert [shard.key for shard in keeper.status().shards] == before

    # A rank that falls back takes the others with it, or they could hold parts of two checkpoints.
    for each, where in zip(ranks, (keeper.folder, tmp_path), strict=True):
        each.begin(
            f"weightcache.attachment_of(load('{folder}', socket_dir='{where}', timeout=0, fallback=True))"
        )
    assert [each.result() for each in ranks] == [None, None]

    # As if the checkpoint had been replaced between the two ranks' attaches.
    ranks[1].run("weightcache.attachment_of(model).manifest.fingerprint.traits['digest'] = '\"other\"'")
    assert (
        ranks.run(
            "weightcache.engines.transformers.ranks.all_agree(weightcache.attachment_of(model), model.device)"
        )
        == [False] * 2
    )


@pytest.mark.parametrize("transport", [VMM, IPC])
def test_two_ranks_on_the_gpus_that_there_are(serve, small_llama, transport):
    keeper = serve(small_llama, "--tensor-parallel", 2, transport=transport).ready()
    uuids = [f"GPU-{torch.cuda.get_device_properties(at).uuid}" for at in range(torch.cuda.device_count())]
    assert [shard.device for shard in keeper.status().shards] == (uuids * 2)[:2]
    assert_sharded(keeper, AutoModelForCausalLM.from_pretrained(small_llama))
    assert weightcache.attach(keeper.folder, rank=1).traits.gpu_architecture.startswith("sm_")


@pytest.mark.gpu
def test_each_rank_gets_a_model_around_its_shard_on_the_gpu(serve, engine, small_llama, tmp_path):
    keeper = serve(small_llama, "--tensor-parallel", 2, transport="vmm")
    ranks = Ranks(engine, tmp_path / "store", {})
    keeper.ready()
    ranks.run(f"model = load('{small_llama}'); cache = weightcache.attachment_of(model)")
    assert ranks.run("cache.traits.tensor_parallel_rank") == [0, 1]
    assert (
        ranks.run("model.device.type == 'cuda' and all(map(cache.holds, model.parameters()))") == [True] * 2
    )


def assert_sharded(keeper, whole):
    shards = [weightcache.attach(keeper.folder, rank=rank) for rank in range(2)]
    assert [each.traits.tensor_parallel_rank for each in shards] == [0, 1]
    assert all(each.nbytes < 0.7 * sum(weight.nbytes for weight in whole.parameters()) for each in shards)
    for name, axis in (("self_attn.q_proj", 0), ("self_attn.o_proj", 1), ("mlp.down_proj", 1)):
        name = f"model.layers.1.{name}.weight"
        assert torch.equal(
            torch.cat([each.tensors[name].cpu() for each in shards], axis), whole.get_parameter(name)
        )
    if shards[0].device == shards[1].device:
        with pytest.raises(weightcache.CacheMissError, match=r"has rank 0 on .*, rank 1 on .*; pass rank="):
            weightcache.attach(keeper.folder)
