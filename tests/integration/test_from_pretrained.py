import json
import logging
import shutil

import pytest
import torch
import transformers
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSeq2SeqLM

import weightcache
from tests.support.models import SMALL, SMALL_DECODER, SMOLLM, save_small_llama
from tests.support.processes import Keeper, run_engine

PROMPT = torch.arange(10, 18)[None]
ARCHITECTURES = {
    "gpt2": (AutoModelForCausalLM, dict(vocab_size=256, n_embd=64, n_layer=2, n_head=4)),
    "qwen3_moe": (
        AutoModelForCausalLM,
        dict(SMALL_DECODER, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=32, dtype="bfloat16"),
    ),
    "bert": (AutoModel, dict(SMALL, num_attention_heads=4)),
    "t5": (AutoModelForSeq2SeqLM, dict(vocab_size=256, d_model=64, d_ff=128, num_layers=2, num_heads=4)),
}


def greedy(model):
    return model.generate(PROMPT, do_sample=False, min_new_tokens=32, max_new_tokens=32)[0, 8:].tolist()


def mapped_ranges():
    """From the kernel, not from the loader."""
    with open("/proc/self/maps") as maps:
        spans = [line.split()[0].split("-") for line in maps if "memfd:weightcache" in line]
    return [range(int(start, 16), int(end, 16)) for start, end in spans]


def assert_nothing_copied(model):
    ranges = mapped_ranges()
    weights = model.state_dict()
    assert weights
    assert [name for name, each in weights.items() if not any(each.data_ptr() in at for at in ranges)] == []


@pytest.fixture(scope="module")
def llama_sockets(small_llama, tmp_path_factory):
    with Keeper(
        small_llama, tmp_path_factory.mktemp("s"), "--device", "cpu", "--name", "team/llama"
    ) as keeper:
        yield keeper.ready().folder


@pytest.fixture
def cached(llama_sockets, monkeypatch):
    monkeypatch.setenv("WEIGHTCACHE_SOCKET_DIR", str(llama_sockets))


def test_a_hub_model_generates_as_from_disk(serve):
    keeper = serve(SMOLLM).ready()
    config = keeper.status().config
    assert (config.model, config.engine, len(config.revision)) == (SMOLLM, "transformers", 40)
    model = weightcache.from_pretrained(
        AutoModelForCausalLM, SMOLLM, revision=config.revision, socket_dir=keeper.folder
    )
    disk = AutoModelForCausalLM.from_pretrained(SMOLLM)
    assert_nothing_copied(model)
    assert greedy(model) == greedy(disk)
    assert model.generation_config.eos_token_id == disk.generation_config.eos_token_id


def test_successive_engines_work_with_the_checkpoint_deleted(serve, tmp_path):
    folder = save_small_llama(tmp_path / "model", max_shard_size="100KB")
    expected = greedy(AutoModelForCausalLM.from_pretrained(folder))
    keeper = serve(folder).ready()
    shutil.rmtree(folder)
    engine = """
        import sys, torch, weightcache
        from transformers import AutoModelForCausalLM
        model = weightcache.from_pretrained(AutoModelForCausalLM, sys.argv[1], socket_dir=sys.argv[2])
        prompt = torch.arange(10, 18)[None]
        print(model.generate(prompt, do_sample=False, min_new_tokens=32, max_new_tokens=32)[0, 8:].tolist())
    """
    assert [run_engine(engine, folder, keeper.folder) for _ in range(2)] == [expected, expected]


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_other_architectures_give_the_same_outputs(serve, tmp_path, kind):
    auto_class, settings = ARCHITECTURES[kind]
    auto_class.from_config(transformers.AutoConfig.for_model(kind, **settings)).save_pretrained(tmp_path)
    keeper = serve(tmp_path)
    model = weightcache.from_pretrained(auto_class, tmp_path, socket_dir=keeper.folder, timeout=300)
    inputs = {"input_ids": PROMPT, **({"decoder_input_ids": PROMPT} if kind == "t5" else {})}
    assert_nothing_copied(model)
    with torch.no_grad():
        assert torch.equal(model(**inputs)[0], auto_class.from_pretrained(tmp_path)(**inputs)[0])


@pytest.mark.usefixtures("cached")
class TestWithACachedLlama:
    def test_ties_are_kept_and_stored_once(self):
        model = weightcache.from_pretrained(transformers.LlamaForCausalLM)
        assert model.lm_head.weight is model.model.embed_tokens.weight
        assert not model.training
        own = sum(each.nbytes for each in model.parameters())
        assert own <= weightcache.attachment_of(model).nbytes < own + model.lm_head.weight.nbytes

    def test_working_buffers_are_private_and_writable(self):
        first, second = (weightcache.from_pretrained(AutoModelForCausalLM) for _ in range(2))
        first.model.rotary_emb.inv_freq.zero_()
        assert second.model.rotary_emb.inv_freq[0] == 1

    def test_the_base_model_attaches_too(self, small_llama):
        model = weightcache.from_pretrained(AutoModel, "team/llama")
        assert_nothing_copied(model)
        assert torch.equal(model(PROMPT)[0], AutoModel.from_pretrained(small_llama)(PROMPT)[0])

    def test_options_that_leave_the_weights_alone_are_honoured(self, small_llama):
        options = dict(dtype=torch.float32, device_map="auto", attn_implementation="eager", use_cache=False)
        model = weightcache.from_pretrained(AutoModelForCausalLM, small_llama, token="unused", **options)
        assert (model.config._attn_implementation, model.config.use_cache) == ("eager", False)

    def test_defaults_and_aliases_are_no_miss(self):
        options = dict(dtype="float", revision="main", subfolder="", force_download=False, config=None)
        assert_nothing_copied(weightcache.from_pretrained(AutoModelForCausalLM, **options))

    def test_the_class_cannot_be_left_out(self):
        with pytest.raises(weightcache.SettingsError, match="first argument is a class"):
            weightcache.from_pretrained("team/llama")

    def test_the_same_files_under_another_path_are_a_hit(self, small_llama, tmp_path):
        (tmp_path / "mount").symlink_to(small_llama)
        assert_nothing_copied(weightcache.from_pretrained(AutoModelForCausalLM, tmp_path / "mount"))

    @pytest.mark.parametrize(
        ("model_class", "model", "options", "message"),
        [
            (AutoModelForCausalLM, "team/other", {}, "model: wanted team/other, cached team/llama"),
            (AutoModelForCausalLM, None, {"dtype": torch.float16}, "dtype: wanted float16, cached float32"),
            (AutoModelForCausalLM, None, {"revision": "v2"}, "revision: wanted v2, cached main"),
            (AutoModelForCausalLM, None, {"device_map": "cuda"}, "asks for cuda and the weights are on cpu"),
            (AutoModelForCausalLM, None, {"rope_theta": 5.0}, "without rope_theta"),
            (transformers.AutoModelForSequenceClassification, None, {}, "score.weight.*LlamaForCausalLM"),
            (transformers.BertModel, None, {}, "BertModel cannot hold a llama model"),
            (AutoModelForSeq2SeqLM, None, {}, "AutoModelForSeq2SeqLM cannot hold a llama model"),
        ],
    )
    def test_a_miss_says_what_differs(self, model_class, model, options, message):
        with pytest.raises(weightcache.CacheMissError, match=message):
            weightcache.from_pretrained(model_class, model, **options)

    def test_a_fine_tune_is_a_miss_and_its_fallback_is_logged_and_counted(self, tmp_path, caplog):
        tuned = save_small_llama(tmp_path, seed=1)
        with pytest.raises(weightcache.CacheMissError, match="is not the file that was cached"):
            weightcache.from_pretrained(AutoModelForCausalLM, tuned)
        before = weightcache.fallback_counts().get("CacheMiss", 0)
        with caplog.at_level(logging.WARNING, "weightcache"):
            model = weightcache.from_pretrained(AutoModelForCausalLM, tuned, fallback=True)
        assert torch.equal(model.lm_head.weight, AutoModelForCausalLM.from_pretrained(tuned).lm_head.weight)
        assert weightcache.attachment_of(model) is None
        assert weightcache.fallback_counts()["CacheMiss"] == before + 1
        assert f"loading {tuned} from disk" in caplog.text


def test_a_config_that_names_no_class_keeps_its_head(serve, small_llama, tmp_path):
    folder = shutil.copytree(small_llama, tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"architectures": None}))
    model = weightcache.from_pretrained(AutoModelForCausalLM, socket_dir=serve(folder).ready().folder)
    assert greedy(model) == greedy(AutoModelForCausalLM.from_pretrained(folder))


def test_tensors_as_stored_are_no_transformers_model(serve, small_llama):
    keeper = serve(small_llama, "--engine", "safetensors")
    with pytest.raises(weightcache.CacheMissError, match="engine: wanted transformers, cached safetensors"):
        weightcache.from_pretrained(AutoModelForCausalLM, socket_dir=keeper.folder, timeout=300)
