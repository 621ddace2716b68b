"""What transformers loads, a keeper serves, to any class whose tensors are all in the checkpoint."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import weightcache
from tests.support.models import SMALL, SMALL_DECODER, edit_json
from tests.support.plain import assert_as_from_disk
from tests.support.processes import Keeper

pytestmark = pytest.mark.xdist_group("one keeper of ordinary checkpoints")
MASK = "wav2vec2.masked_spec_embed"
FILES = dict(subfolder="en", variant="fp16")


def make(kind, folder, settings, **saving):
    model_class = getattr(transformers, kind)
    model = model_class(model_class.config_class(**settings))
    for weight in model.parameters():
        weight.data.normal_()  # or norms and biases would all be alike
    model.save_pretrained(folder, **saving)
    return model


def save_merged_experts(folder):
    """Its config names the base class, and its index a patch and a draft head that has been stripped."""
    experts = dict(num_experts=12, num_experts_per_tok=2, moe_intermediate_size=16)
    settings = SMALL_DECODER | experts | dict(tie_word_embeddings=False)
    make("Qwen3MoeForCausalLM", folder, settings, max_shard_size="100KB", variant="fp16")
    edit_json(folder / "config.json", architectures=["Qwen3MoeModel"], dtype="float16")
    edit_json(folder / "generation_config.json", eos_token_id=[2, 7])
    patch = {"model.norm.weight": torch.full([SMALL["hidden_size"]], 2.0), "mtp.norm.weight": torch.ones(4)}
    save_file(patch, folder / "patch.safetensors")
    index = folder / "model.safetensors.index.fp16.json"
    listed = json.loads(index.read_text())["weight_map"]
    listed = {name: f"./{file}" for name, file in listed.items()}
    edit_json(index, weight_map=listed | dict.fromkeys([*patch, "mtp.fc.weight"], "patch.safetensors"))
    save_file({"model.norm.weight": torch.zeros(1)}, folder / "model.safetensors")


def save_old_bert(folder):
    """As the first ones were: pickled, with all the heads of pre-training, and older names."""
    model = make("BertForPreTraining", folder, dict(SMALL, num_attention_heads=4, num_labels=3))
    edit_json(folder / "config.json", architectures=["BertForMaskedLM"])
    stored = {name.replace("Norm.weight", "Norm.gamma"): each for name, each in model.state_dict().items()}
    torch.save(stored, folder / "pytorch_model.bin", _use_new_zipfile_serialization=False)
    (folder / "model.safetensors").rename(folder / "model.stray.safetensors")


def save_speech(folder):
    """In pickled shards, without a vector that only training reads."""
    make("Wav2Vec2ForCTC", folder, dict(SMALL, num_attention_heads=4, conv_dim=[8] * 7))
    stored = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
    del stored[MASK]
    listed = {name: f"pytorch_model-0000{1 + place % 2}-of-00002.bin" for place, name in enumerate(stored)}
    for file in set(listed.values()):
        torch.save({name: stored[name] for name in stored if listed[name] == file}, folder / file)
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"metadata": {}, "weight_map": listed}))
    (folder / "model.safetensors").unlink()


def save_multimodal(folder):
    linear = dict(
        linear_key_head_dim=8, linear_value_head_dim=8, linear_num_key_heads=2, linear_num_value_heads=2
    )
    text = dict(SMALL_DECODER, head_dim=32, layer_types=["linear_attention", "full_attention"], **linear)
    vision = dict(depth=1, hidden_size=16, intermediate_size=16, num_heads=2, out_hidden_size=64)
    make("Qwen3_5ForConditionalGeneration", folder, dict(text_config=text, vision_config=vision))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ordinary")
    torch.manual_seed(0)
    save_merged_experts(folder / "model/en")
    others = dict(bert=save_old_bert, speech=save_speech, multimodal=save_multimodal)
    for name, save in others.items():
        save(folder / name)
    flags = [f"--{name}={value}" for name, value in FILES.items()]
    flags += [f"--component={name}={folder / name}" for name in others]
    with Keeper(folder / "model", folder / "sockets", "--device=cpu", *flags) as keeper:
        keeper.ready()
        yield folder


def attach(folder, component, kind, **options):
    place = dict(socket_dir=folder / "sockets", component=component)
    return weightcache.from_pretrained(getattr(transformers, kind), folder / component, **place, **options)


@pytest.mark.parametrize(
    ("component", "kind", "options"),
    [
        ("model", "AutoModel", FILES),
        ("model", "AutoModelForCausalLM", FILES),
        ("model", "Qwen3MoeForCausalLM", FILES | dict(use_cache=False)),
        ("bert", "AutoModelForMaskedLM", {}),
        ("bert", "AutoModel", dict(num_labels=3, use_safetensors=False)),
        ("bert", "BertForPreTraining", {}),
        ("bert", "AutoModelForNextSentencePrediction", {}),
        ("multimodal", "AutoModelForImageTextToText", {}),
        ("multimodal", "AutoModelForCausalLM", {}),
        ("multimodal", "Qwen3_5ForCausalLM", {}),
        ("multimodal", "AutoModel", {}),
    ],
)
def test_a_class_that_the_checkpoint_fills_is_a_hit(folder, component, kind, options):
    plain = getattr(transformers, kind).from_pretrained(folder / component, **options)
    assert_as_from_disk(attach(folder, component, kind, **options), plain)


@pytest.mark.parametrize(("kind", "name"), [("AutoModelForCTC", MASK), ("AutoModel", "masked_spec_embed")])
def test_a_weight_that_only_training_reads_is_made_by_each_engine(folder, kind, name, caplog):
    model, plain = (
        attach(folder, "speech", kind),
        getattr(transformers, kind).from_pretrained(folder / "speech"),
    )
    assert_as_from_disk(model, plain, but=[name])
    assert f"lacks {name}" in caplog.text
    assert MASK not in weightcache.attachment_of(model).tensors


def test_with_no_model_named_the_keepers_choice_of_files_stands(folder):
    model = weightcache.from_pretrained(transformers.AutoModel, socket_dir=folder / "sockets")
    assert model.norm.weight[0] == 2


def test_a_config_with_no_dtype_means_the_stored_one(folder):
    config = transformers.AutoConfig.from_pretrained(folder / "model/en")
    config.dtype = None
    with pytest.raises(weightcache.CacheMissError, match=r"dtype: wanted float32, cached float16$"):
        attach(folder, "model", "AutoModel", config=config, **FILES)


def test_a_stored_tensor_that_no_class_loads_takes_no_memory(folder):
    assert "mtp.norm.weight" not in weightcache.attach(folder / "sockets").tensors


@pytest.mark.parametrize(
    ("component", "kind", "options", "message"),
    [
        ("model", "AutoModel", dict(subfolder="en"), "checkpoint bytes: wanted 4,"),
        ("model", "AutoModel", dict(variant="fp16"), "subfolder: wanted none, cached en"),
        ("model", "AutoModel", FILES | dict(variant="bf16"), "variant: wanted bf16, cached fp16"),
        (
            "model",
            "AutoModel",
            FILES | dict(use_safetensors=False),
            "use_safetensors: wanted false, cached true",
        ),
        ("bert", "AutoModel", dict(variant="stray"), "checkpoint bytes"),
        ("bert", "AutoModel", dict(use_safetensors=True), "use_safetensors: wanted true, cached false"),
        ("bert", "AutoModel", dict(num_labels=4), "num_labels: wanted 4, cached 3"),
        ("bert", "AutoModelForSequenceClassification", {}, "needs classifier.weight"),
    ],
)
def test_other_files_and_weights_that_were_never_stored_are_a_miss(folder, component, kind, options, message):
    with pytest.raises(weightcache.CacheMissError, match=message):
        attach(folder, component, kind, **options)
