"""Tiny seeded checkpoints, one for each way in which vLLM lays weights out on an H100."""

import base64
import io
import itertools
import json
import string
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from PIL import Image
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import Qwen3MoeConfig

from tests.vllm import architectures
from tests.vllm.architectures import IMAGE_SIDE, LAYERS, PATCH_SIDE, SPECIAL_TOKENS, VOCABULARY
from tests.vllm.quantizers import FORMATS, FP8_MAX, Format, calibrated

CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message['role'] }}: "
    "{% if message['content'] is string %}{{ message['content'] }}{% else %}"
    "{% for part in message['content'] %}"
    "{% if part['type'] == 'text' %}{{ part['text'] }}{% else %}<image>{% endif %}"
    "{% endfor %}{% endif %}</s>{% endfor %}assistant:"
)


@dataclass(frozen=True)
class Case:
    architecture: Callable
    format: Format | None = None
    arguments: tuple[str, ...] = ()
    # It writes what the case needs beside the model, and gives the arguments that name it.
    companion: Callable = lambda folder: []

    def make(self, folder: Path) -> list[str]:
        """Write the model into `folder`, and give the further arguments that `vllm serve` needs for it."""
        config, tensors = self.architecture()
        if self.format:
            config["quantization_config"] = self.format.config
            for name in [name for name in tensors if name.endswith("_proj.weight")]:
                layer = name.removesuffix(".weight")
                parts = self.format.quantize(layer, tensors.pop(name))
                tensors |= {f"{layer}.{suffix}": value for suffix, value in parts.items()}
        write_tensors(folder / "model.safetensors", tensors)
        write_json(folder / "config.json", config)
        write_tokenizer(folder)
        return [*self.arguments, *self.companion(folder)]


def save_packed_experts(folder):
    """Qwen3-30B-A3B's shapes with random weights, packed to four bits as compressed-tensors does: 17 GB."""
    shape = dict(num_hidden_layers=48, head_dim=128, norm_topk_prob=True)
    packing = FORMATS["ct-w4a16"]
    config = Qwen3MoeConfig(
        architectures=["Qwen3MoeForCausalLM"], dtype="bfloat16", quantization_config=packing.config, **shape
    )
    config.save_pretrained(folder)
    wide, inner, head = config.hidden_size, config.moe_intermediate_size, config.head_dim
    queries, keys = head * config.num_attention_heads, head * config.num_key_value_heads
    layer = {
        "input_layernorm": [wide],
        "post_attention_layernorm": [wide],
        "mlp.gate": [config.num_experts, wide],
    }
    parts = dict(q_proj=[queries, wide], k_proj=[keys, wide], v_proj=[keys, wide], o_proj=[wide, queries])
    layer |= {f"self_attn.{name}": each for name, each in dict(parts, q_norm=[head], k_norm=[head]).items()}
    for name, each in dict(gate_proj=[inner, wide], up_proj=[inner, wide], down_proj=[wide, inner]).items():
        layer |= {f"mlp.experts.{at}.{name}": each for at in range(config.num_experts)}
    table = [config.vocab_size, wide]
    files = [{"model.embed_tokens": table, "model.norm": [wide], "lm_head": table}]
    for at in range(config.num_hidden_layers):
        files.append({f"model.layers.{at}.{name}": each for name, each in layer.items()})

    torch.manual_seed(0)
    places = {}
    for number, shapes in enumerate(files, 1):
        tensors, file = {}, f"model-{number:05}-of-{len(files):05}.safetensors"
        for name, each in shapes.items():
            with torch.device("cuda"):
                weight = torch.empty(each, dtype=torch.bfloat16).normal_(float("norm" in name), 0.02)
                parts = packing.quantize(name, weight) if name.endswith("_proj") else dict(weight=weight)
            tensors |= {f"{name}.{suffix}": value for suffix, value in parts.items()}
        write_tensors(folder / file, tensors)
        places |= dict.fromkeys(tensors, file)
    write_json(folder / "model.safetensors.index.json", dict(metadata={}, weight_map=places))


def write_json(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content, indent=2))


def write_tensors(path, tensors):
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file({name: value.contiguous() for name, value in tensors.items()}, path, dict(format="pt"))


def write_tokenizer(folder):
    """Bytes and pairs of letters, so that any text encodes and any token decodes."""
    singles = SPECIAL_TOKENS + sorted(pre_tokenizers.ByteLevel.alphabet())
    merges = list(itertools.product(string.ascii_letters, string.ascii_lowercase))[
        : VOCABULARY - len(singles)
    ]
    tokens = singles + [first + second for first, second in merges]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = dict(tokenizer_class="PreTrainedTokenizerFast", bos_token="<s>", eos_token="</s>")
    write_json(folder / "tokenizer_config.json", settings | dict(unk_token="</s>", pad_token="</s>"))
    (folder / "chat_template.jinja").write_text(CHAT_TEMPLATE)


def write_processor(folder):
    images = dict(
        image_processor_type="CLIPImageProcessor",
        processor_class="LlavaProcessor",
        size=dict(shortest_edge=IMAGE_SIDE),
        crop_size=dict(height=IMAGE_SIDE, width=IMAGE_SIDE),
    )
    processor = dict(
        processor_class="LlavaProcessor",
        image_token="<image>",
        patch_size=PATCH_SIDE,
        num_additional_image_tokens=1,
        vision_feature_select_strategy="default",
    )
    write_json(folder / "preprocessor_config.json", images)
    write_json(folder / "processor_config.json", processor)
    return []


def image_request(model, **settings):
    """The body of a chat request that shows the `multimodal` case a picture."""
    ramp = Image.linear_gradient("L")
    picture = io.BytesIO()
    Image.merge("RGB", [ramp, ramp.rotate(90), Image.radial_gradient("L")]).save(picture, "PNG")
    url = "data:image/png;base64," + base64.b64encode(picture.getvalue()).decode()
    content = [dict(type="image_url", image_url=dict(url=url)), dict(type="text", text="What is this?")]
    return (
        dict(model=model, messages=[dict(role="user", content=content)], max_tokens=16, temperature=0)
        | settings
    )


def write_adapter(folder):
    rank, adapter, tensors = 8, folder / "adapter", {}
    for name, weight in architectures.llama()[1].items():
        if name.endswith("_proj.weight"):
            outputs, inputs = weight.shape
            prefix = f"base_model.model.{name.removesuffix('.weight')}"
            tensors |= architectures.weights(prefix, lora_A=[rank, inputs], lora_B=[outputs, rank])
    targets = sorted({name.split(".")[-3] for name in tensors})
    config = dict(peft_type="LORA", task_type="CAUSAL_LM", r=rank, lora_alpha=4, target_modules=targets)
    write_tensors(adapter / "adapter_model.safetensors", tensors)
    write_json(adapter / "adapter_config.json", config)
    return ["--enable-lora", "--lora-modules", f"adapter={adapter}"]


def speculation(method, **settings):
    return "--speculative-config", json.dumps(dict(method=method, num_speculative_tokens=2) | settings)


def draft(method, architecture):
    def write(folder):
        Case(architecture).make(folder / "draft")
        return speculation(method, model=str(folder / "draft"))

    return write


def with_kv_scales(architecture):
    def build():
        config, tensors = architecture()
        for name in [f"{layer}.self_attn.{kind}_scale" for layer in LAYERS for kind in "kv"]:
            tensors[name] = calibrated(name) / FP8_MAX
        return config, tensors

    return build


# For an FP8 cache vLLM prefers FlashAttention 4, which needs CuTe DSL.
FP8_CACHE = "--kv-cache-dtype", "fp8", "--attention-backend", "TRITON_ATTN"

CASES: dict[str, Case] = {}
for kind, model in dict(dense=architectures.llama, experts=architectures.qwen3_moe).items():
    CASES[f"bf16-{kind}"] = Case(model)
    CASES[f"fp8-online-{kind}"] = Case(model, arguments=("--quantization", "fp8"))
    CASES[f"fp8-kv-{kind}"] = Case(with_kv_scales(model), FORMATS["fp8-tensor"], FP8_CACHE)
    CASES |= {f"{name}-{kind}": Case(model, layout) for name, layout in FORMATS.items()}

CASES |= {
    # vLLM runs Llama through Transformers, and Qwen3 with code of its own.
    "bf16-native-dense": Case(architectures.qwen3),
    # Machete comes first on Hopper, but Marlin takes the shapes that it cannot.
    "awq-marlin-dense": Case(architectures.llama, FORMATS["awq"], ("--linear-backend", "marlin")),
    "gptq-marlin-dense": Case(architectures.llama, FORMATS["gptq"], ("--linear-backend", "marlin")),
    # vLLM renders chats for gpt-oss in a vocabulary of its own, so these two can serve only completions.
    "mxfp4-experts": Case(architectures.gpt_oss),
    "mxfp4-marlin-experts": Case(architectures.gpt_oss, arguments=("--moe-backend", "marlin")),
    "multimodal": Case(architectures.llava, companion=write_processor),
    "mamba-hybrid": Case(architectures.granite_hybrid),
    # Triton's kernel spares this case those that are compiled for DeepSeek's heads alone.
    "mla": Case(architectures.deepseek, arguments=("--attention-backend", "TRITON_MLA")),
    "lora": Case(architectures.llama, companion=write_adapter),
    "eagle": Case(architectures.llama, companion=draft("eagle", architectures.eagle)),
    "mtp": Case(architectures.mimo, arguments=speculation("mtp")),
    "draft-model": Case(architectures.llama, companion=draft("draft_model", architectures.qwen3)),
}


def make_awkward(folder, name):
    """A model of that class in awkward.py. Gives its arguments."""
    classes = json.dumps({"Qwen3ForCausalLM": f"tests.vllm.awkward:{name}"})
    return [*CASES["bf16-native-dense"].make(folder), f"--model-class-overrides={classes}"]
