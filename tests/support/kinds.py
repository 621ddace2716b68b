"""One small model of each kind, and a digest of its outputs."""

import hashlib
import os

import torch
import transformers
from transformers import AutoConfig

import weightcache
from tests.support.host_tier import NoSharedOperands, cpu_standing_in_for_gpu
from tests.support.models import PROMPT, SMALL, SMALL_DECODER, raw_bytes

_ENCODER = {**SMALL, "num_attention_heads": 4}
_WHISPER = dict(d_model=64, num_mel_bins=8, max_source_positions=16, encoder_ffn_dim=64, decoder_ffn_dim=64)
_EXPERTS = dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=32, dtype="bfloat16")
# By component: the Auto class, the model type and its settings.
KINDS = {
    "model": ("AutoModelForCausalLM", "gpt2", dict(vocab_size=256, n_embd=64, n_layer=2, n_head=4)),
    "encoder": ("AutoModel", "bert", _ENCODER),
    "seq2seq": ("AutoModelForSeq2SeqLM", "t5", dict(vocab_size=256, d_model=64, d_ff=128, num_layers=2)),
    "vision": ("AutoModelForImageClassification", "vit", dict(_ENCODER, image_size=32, patch_size=8)),
    "audio": (
        "AutoModelForSpeechSeq2Seq",
        "whisper",
        dict(_WHISPER, encoder_attention_heads=4, decoder_attention_heads=4),
    ),
    "experts": ("AutoModelForCausalLM", "qwen3_moe", dict(SMALL_DECODER, **_EXPERTS)),
}


def save_all(folder):
    torch.manual_seed(0)
    for kind, (auto, model_type, settings) in KINDS.items():
        model = getattr(transformers, auto).from_config(AutoConfig.for_model(model_type, **settings))
        model.save_pretrained(folder / kind)


def evict(folder):
    """From the page cache."""
    for path in folder.rglob("*.safetensors"):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def from_disk(folder, device):
    models = {
        kind: getattr(transformers, KINDS[kind][0]).from_pretrained(f"{folder}/{kind}") for kind in KINDS
    }
    for model in models.values():
        for weight in model.parameters():
            weight.data = weight.data.clone()  # a CPU's kernels round differently on unaligned memory
    return {kind: model.to(device) for kind, model in models.items()}


def attached(folder):
    models = {
        kind: weightcache.from_pretrained(getattr(transformers, auto), f"{folder}/{kind}", component=kind)
        for kind, (auto, _, _) in KINDS.items()
    }
    for model in models.values():
        assert all(map(weightcache.attachment_of(model).holds, model.parameters()))
    return models


def outputs(models):
    return {kind: _output(kind, model) for kind, model in models.items()}


def outputs_from_the_host_tier():
    with cpu_standing_in_for_gpu():
        models = {
            kind: weightcache.from_pretrained(getattr(transformers, auto), component=kind)
            for kind, (auto, _, _) in KINDS.items()
        }
    with NoSharedOperands(*map(weightcache.attachment_of, models.values())):
        return outputs(models)


def _output(kind, model):
    noise = torch.randn(3072, generator=torch.Generator().manual_seed(0))
    inputs = {
        "seq2seq": dict(input_ids=PROMPT, decoder_input_ids=PROMPT),
        "vision": dict(pixel_values=noise.view(1, 3, 32, 32)),
        "audio": dict(input_features=noise[:256].view(1, 8, 32), decoder_input_ids=PROMPT),
    }.get(kind, dict(input_ids=PROMPT))
    with torch.no_grad():
        output = model(**{name: each.to(model.device) for name, each in inputs.items()})[0]
    assert output.isfinite().all()
    assert output.float().std() > 0
    return hashlib.sha256(raw_bytes(output)).hexdigest()
