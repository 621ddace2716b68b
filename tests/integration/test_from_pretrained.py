import logging
import os
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSeq2SeqLM

import weightcache
from tests.support.models import PROMPT, SMOLLM, edit_json, greedy, save_small_llama
from tests.support.plain import assert_as_from_disk
from tests.support.processes import cli, run_engine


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


@pytest.fixture
def cached(llama_keeper, monkeypatch):
    monkeypatch.setenv("WEIGHTCACHE_SOCKET_DIR", str(llama_keeper.folder))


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
    assert model.generation_config.to_diff_dict() == disk.generation_config.to_diff_dict()


def test_successive_engines_work_with_the_checkpoint_deleted(serve, tmp_path):
    folder = save_small_llama(tmp_path / "model", max_shard_size="100KB")
    expected = greedy(AutoModelForCausalLM.from_pretrained(folder))
    keeper = serve(folder).ready()
    for shard in folder.glob("*.safetensors"):
        shard.unlink()
    assert (
        greedy(weightcache.from_pretrained(AutoModelForCausalLM, folder, socket_dir=keeper.folder))
        == expected
    )
    shutil.rmtree(folder)
    engine = """
        import sys, torch, weightcache
        from transformers import AutoModelForCausalLM
        model = weightcache.from_pretrained(AutoModelForCausalLM, sys.argv[1], socket_dir=sys.argv[2])
        prompt = torch.arange(10, 18)[None]
        print(model.generate(prompt, do_sample=False, min_new_tokens=32, max_new_tokens=32)[0, 8:].tolist())
    """
    assert run_engine(engine, folder, keeper.folder) == expected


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
        options = dict(
            dtype="float", revision="main", subfolder="", force_download=False, config=None, variant=None
        )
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
            (AutoModelForCausalLM, None, {"rope_theta": 5.0}, "rope_theta: wanted 5.0, cached unset"),
            (transformers.AutoModelForSequenceClassification, None, {}, "score.weight.*LlamaForCausalLM"),
            (
                AutoModelForCausalLM,
                None,
                {"quantization_config": {"quant_method": "fp8"}},
                'quantization: wanted fp8, cached none; quantization_config: wanted {"quant_method": "fp8"}',
            ),
            (AutoModelForCausalLM, None, {"bos_token_id": None}, "bos_token_id: wanted none, cached 1"),
            (AutoModelForCausalLM, None, {"foo": None}, "foo: wanted none, cached unset"),
            (AutoModelForCausalLM, None, {"variant": ""}, "variant is empty"),
            (AutoModelForCausalLM, None, {"dtype": "auto", "torch_dtype": "bfloat16"}, "wanted bfloat16"),
            (transformers.BertModel, None, {}, "BertModel cannot hold a llama model"),
            (AutoModelForSeq2SeqLM, None, {}, "AutoModelForSeq2SeqLM cannot hold a llama model"),
        ],
    )
    def test_a_miss_says_what_differs(self, model_class, model, options, message):
        with pytest.raises(weightcache.CacheMissError, match=message):
            weightcache.from_pretrained(model_class, model, **options)

    def test_a_resharded_copy_is_a_hit_and_is_read_only_once(self, small_llama, tmp_path, monkeypatch):
        AutoModelForCausalLM.from_pretrained(small_llama).save_pretrained(tmp_path, max_shard_size="100KB")
        edit_json(tmp_path / "generation_config.json", eos_token_id=99)
        model = weightcache.from_pretrained(AutoModelForCausalLM, tmp_path)
        assert_nothing_copied(model)
        assert model.generation_config.eos_token_id == 99
        monkeypatch.delattr(os, "preadv")
        assert_nothing_copied(weightcache.from_pretrained(AutoModelForCausalLM, tmp_path))

    def test_a_copy_that_was_a_hit_is_a_miss_once_one_bit_changes(self, small_llama, tmp_path):
        folder = shutil.copytree(small_llama, tmp_path / "copy")
        assert_nothing_copied(weightcache.from_pretrained(AutoModelForCausalLM, folder))
        content = bytearray((folder / "model.safetensors").read_bytes())
        content[-1000] ^= 1
        (folder / "model.safetensors").write_bytes(content)
        shutil.copystat(small_llama / "model.safetensors", folder / "model.safetensors")
        with pytest.raises(weightcache.CacheMissError, match="digest: wanted"):
            weightcache.from_pretrained(AutoModelForCausalLM, folder)

    def test_the_same_weights_with_another_rope_are_a_miss(self, small_llama, tmp_path):
        folder = shutil.copytree(small_llama, tmp_path / "copy")
        rope = {"rope_type": "default", "rope_theta": 5e5}
        edit_json(folder / "config.json", rope_parameters=rope)
        for model, options in (
            (folder, {}),
            (small_llama, {"config": transformers.AutoConfig.from_pretrained(folder)}),
            (small_llama, {"rope_parameters": rope}),
        ):
            with pytest.raises(
                weightcache.CacheMissError, match=r"rope_theta: wanted 500000.0, cached 10000.0$"
            ):
                weightcache.from_pretrained(AutoModelForCausalLM, model, **options)

    def test_the_models_own_config_is_a_hit_and_its_options_apply(self, small_llama):
        config = transformers.AutoConfig.from_pretrained(
            small_llama, attn_implementation="eager", use_cache=False
        )
        model = weightcache.from_pretrained(AutoModelForCausalLM, config=config, hidden_size=64)
        assert_nothing_copied(model)
        assert (model.config._attn_implementation, model.config.use_cache) == ("eager", False)

    def test_a_value_beside_a_config_is_a_miss_as_a_disk_load_refuses_it(self, small_llama):
        options = dict(config=transformers.AutoConfig.from_pretrained(small_llama), use_cache=False)
        with pytest.raises(TypeError, match="use_cache"):
            AutoModelForCausalLM.from_pretrained(small_llama, **options)
        with pytest.raises(weightcache.CacheMissError, match="use_cache must be set in the config"):
            weightcache.from_pretrained(AutoModelForCausalLM, small_llama, **options)

    @pytest.mark.parametrize("model_class", [AutoModelForCausalLM, transformers.LlamaForCausalLM])
    def test_odd_options_mean_what_they_do_on_disk(self, small_llama, tmp_path, model_class):
        transformers.AutoConfig.from_pretrained(small_llama, use_cache=False).save_pretrained(tmp_path)
        for options in (
            dict(config=str(tmp_path)),
            dict(dtype="auto", torch_dtype="float32" if model_class is AutoModelForCausalLM else "bfloat16"),
            dict(return_dict=None),
            dict.fromkeys(["gguf_file", "max_memory", "offload_folder", "adapter_kwargs", "state_dict"]),
            dict.fromkeys(["fusion_config", "kernels_mode", "allow_all_kernels", "from_tf", "_commit_hash"]),
        ):
            model = weightcache.from_pretrained(model_class, small_llama, **options)
            assert_as_from_disk(model, model_class.from_pretrained(small_llama, **options))

    def test_an_adapter_that_a_disk_load_would_apply_is_a_miss(self, small_llama, tmp_path):
        folder = shutil.copytree(small_llama, tmp_path / "tuned")
        (folder / "adapter_config.json").write_text("{}")
        with pytest.raises(weightcache.CacheMissError, match="adapter: wanted the one in"):
            weightcache.from_pretrained(AutoModelForCausalLM, folder)

    def test_a_copy_can_be_trained_and_keeps_its_ties(self, small_llama):
        model = weightcache.from_pretrained(AutoModelForCausalLM, mode="copy")
        assert model.lm_head.weight is model.model.embed_tokens.weight
        model(PROMPT, labels=PROMPT).loss.backward()
        torch.optim.SGD(model.parameters(), lr=1).step()
        disk = AutoModelForCausalLM.from_pretrained(small_llama).lm_head.weight
        assert not torch.equal(model.lm_head.weight, disk)
        assert torch.equal(weightcache.from_pretrained(AutoModelForCausalLM).lm_head.weight, disk)

    @pytest.mark.parametrize("mode", ["copy", "share"])
    def test_a_model_that_wraps_it_leaves_its_weights_alone(self, small_llama, mode):
        class Head(transformers.LlamaPreTrainedModel):
            def __init__(self, body):
                super().__init__(body.config)
                self.body, self.out = body, torch.nn.Linear(2, 2)
                self.post_init()

            def _init_weights(self, module):
                for each in module.parameters():  # those of its children too
                    torch.nn.init.zeros_(each)

        model = weightcache.from_pretrained(AutoModelForCausalLM, mode=mode)
        assert all(each._is_hf_initialized for each in model.modules())  # or a write may end this process
        assert not Head(model).out.weight.any()
        model.init_weights()
        disk = AutoModelForCausalLM.from_pretrained(small_llama)
        torch.testing.assert_close(model.state_dict(), disk.state_dict(), rtol=0, atol=0)

    def test_a_miss_releases_nothing(self):
        with pytest.raises(weightcache.CacheMissError):
            weightcache.from_pretrained(transformers.BertModel, mode="copy", release=True)
        assert_nothing_copied(weightcache.from_pretrained(AutoModelForCausalLM))

    def test_verify_finds_it_whole(self):
        assert cli("verify").stdout == "model rank 0: all 23 tensors match a fresh load\n"

    def test_a_fine_tune_is_a_miss_and_its_fallback_is_logged_and_counted(self, tmp_path, caplog):
        tuned = save_small_llama(tmp_path, seed=1)
        with pytest.raises(
            weightcache.CacheMissError, match=r"digest: wanted [0-9a-f]{32}, cached [0-9a-f]{32}"
        ):
            weightcache.from_pretrained(AutoModelForCausalLM, tuned)
        before = weightcache.fallback_counts().get("CacheMiss", 0)
        with caplog.at_level(logging.WARNING, "weightcache"):
            model = weightcache.from_pretrained(AutoModelForCausalLM, tuned, fallback=True)
        assert torch.equal(model.lm_head.weight, AutoModelForCausalLM.from_pretrained(tuned).lm_head.weight)
        assert weightcache.attachment_of(model) is None
        assert weightcache.fallback_counts()["CacheMiss"] == before + 1
        assert f"loading {tuned} from disk" in caplog.text


def test_a_sparse_config_gives_the_class_dtype_and_attention_of_a_disk_load(serve, small_llama, tmp_path):
    folder = shutil.copytree(small_llama, tmp_path / "model")
    edit_json(folder / "config.json", architectures=None, dtype=None, attn_implementation="eager")
    stored = load_file(folder / "model.safetensors")
    mixed = {name: each if name == "model.norm.weight" else each.bfloat16() for name, each in stored.items()}
    save_file(mixed, folder / "model.safetensors")
    model = weightcache.from_pretrained(AutoModelForCausalLM, socket_dir=serve(folder).ready().folder)
    disk = AutoModelForCausalLM.from_pretrained(folder)
    assert {(each.dtype, each.config._attn_implementation) for each in (model, disk)} == {
        (torch.bfloat16, "eager")
    }
    assert greedy(model) == greedy(disk)


def test_a_model_that_rescales_its_own_weights_gets_copies_of_those(serve, tmp_path):
    config = transformers.RwkvConfig(vocab_size=256, hidden_size=32, num_hidden_layers=2, rescale_every=1)
    transformers.RwkvForCausalLM(config).save_pretrained(tmp_path)
    model = weightcache.from_pretrained(AutoModelForCausalLM, socket_dir=serve(tmp_path).ready().folder)
    torch.testing.assert_close(model(PROMPT)[0], AutoModelForCausalLM.from_pretrained(tmp_path)(PROMPT)[0])


def test_tensors_as_stored_are_no_transformers_model(serve, small_llama):
    keeper = serve(small_llama, "--engine", "safetensors")
    with pytest.raises(weightcache.CacheMissError, match="engine: wanted transformers, cached safetensors"):
        weightcache.from_pretrained(AutoModelForCausalLM, socket_dir=keeper.folder, timeout=300)
