"""Checkpoints with random weights, made on the spot."""

import json
import math
import os
from concurrent.futures import ThreadPoolExecutor

import tokenizers
import torch
import transformers
import xxhash
from safetensors.torch import save_file

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = torch.arange(10, 18)[None]
SMALL = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
SMALL_DECODER = {**SMALL, "num_attention_heads": 4, "num_key_value_heads": 2}


class BytesReader:
    def __init__(self, data):
        self.data = data

    def read_into(self, target, offset):
        target[:] = self.data[offset : offset + len(target)]


def assorted_tensors():
    """Every awkward kind, and one tensor that spans several of the fill's blocks."""
    generator = torch.Generator().manual_seed(0)

    def noise(dtype, *shape):
        raw = torch.randint(0, 256, (*shape, dtype.itemsize), dtype=torch.uint8, generator=generator)
        return raw.flatten(-2).view(dtype)

    names = "uint8 int8 uint16 int16 uint32 int32 uint64 int64 float16 bfloat16 float32 float64 complex64"
    names += " float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu float4_e2m1fn_x2"
    return {
        **{name: noise(getattr(torch, name), 3, 5) for name in names.split()},
        "bool": torch.tensor([True, False, True]),
        "scalar": torch.tensor(2.5),
        "empty": torch.empty(0, 4),
        "large": noise(torch.int32, 1531, 2053),
    }


def greedy(model, **options):
    prompt = PROMPT.to(model.device)
    return model.generate(prompt, do_sample=False, min_new_tokens=32, max_new_tokens=32, **options)[
        0, 8:
    ].tolist()


def edit_json(path, encoding="utf-8", **changes):
    path.write_text(json.dumps(json.loads(path.read_bytes()) | changes), encoding=encoding)


def raw_bytes(tensor):
    return tensor.cpu().contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()


def run_digest(data, chunk=8 << 20):
    """As docs/architecture.md defines it."""
    parts = (xxhash.xxh3_128(data[at : at + chunk]).digest() for at in range(0, len(data), chunk))
    return xxhash.xxh3_128(b"".join(parts)).digest()


def same_tensors(found, expected):
    def facts(tensors):
        return {name: (tensor.dtype, tensor.shape, raw_bytes(tensor)) for name, tensor in tensors.items()}

    return facts(found) == facts(expected)


def save_constant(path, value, count=4):
    """A checkpoint whose one tensor says which it is."""
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file({"weight": torch.full([count], float(value))}, path)
    return path


def save_sparse(path, shapes, dtype="BF16"):
    """Zeros that take no disk. Returns where each tensor's bytes start."""
    header, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + math.prod(shape) * {"BF16": 2, "F32": 4}[dtype]
        header[name] = {"dtype": dtype, "shape": list(shape), "data_offsets": [start, end]}
    text = json.dumps({"__metadata__": {"format": "pt"}, **header}).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + end)
    return {name: 8 + len(text) + entry["data_offsets"][0] for name, entry in header.items()}


def save_small_llama(folder, seed=0, **options):
    torch.manual_seed(seed)
    config = transformers.LlamaConfig(**SMALL_DECODER, tie_word_embeddings=True)
    transformers.LlamaForCausalLM(config).save_pretrained(folder, **options)
    return folder


def byte_tokenizer():
    """256 tokens, so it fits any model here."""
    splitter = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    vocabulary = {letter: index for index, letter in enumerate(sorted(splitter.alphabet()))}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = splitter
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer)


def save_many_tensors(path, count):
    rows = torch.randn(count, 16, 512, generator=torch.Generator().manual_seed(0)).bfloat16()
    save_file({f"model.layers.{index}.mlp.up_proj.weight": row for index, row in enumerate(rows)}, path)


LLAMA_60GB = dict(hidden_size=8192, intermediate_size=28672, num_attention_heads=64, num_hidden_layers=35)


def _save_llama_config(folder, **sizes):
    """Returns its tensors' shapes."""
    config = transformers.LlamaConfig(
        architectures=["LlamaForCausalLM"], dtype="bfloat16", num_key_value_heads=8, **sizes
    )
    config.save_pretrained(folder)
    with torch.device("meta"):
        return {name: each.shape for name, each in transformers.LlamaForCausalLM(config).named_parameters()}


def save_sparse_llama_60gb(folder):
    """Zeros, but for each tensor's last element, whose bits count from 1. Returns the names in that order."""
    shapes = _save_llama_config(folder, **LLAMA_60GB)
    starts = save_sparse(folder / "model.safetensors", shapes)
    with (folder / "model.safetensors").open("r+b") as file:
        for mark, (name, start) in enumerate(starts.items(), 1):
            os.pwrite(file.fileno(), mark.to_bytes(2, "little"), start + shapes[name].numel() * 2 - 2)
    return list(starts)


def save_llama_8b(folder, layers=32):
    """Llama-3.1-8B's shapes in bf16: 291 tensors, 16 GB, four shards. Drawn on the GPU."""
    sizes = dict(vocab_size=128256, hidden_size=4096, intermediate_size=14336, num_attention_heads=32)
    return save_random_llama(folder, **sizes, num_hidden_layers=layers)


def save_random_llama(folder, **sizes):
    shapes = _save_llama_config(folder, **sizes)
    step = math.ceil(len(shapes) / 4)
    files = {name: f"model-{place // step + 1:05}-of-00004.safetensors" for place, name in enumerate(shapes)}

    def save(seed, shard):
        generator = torch.Generator("cuda").manual_seed(seed)
        staging = torch.empty(1 << 24, dtype=torch.bfloat16, pin_memory=True)
        starts = save_sparse(folder / shard, {name: shapes[name] for name in shapes if files[name] == shard})
        with (folder / shard).open("r+b") as file:
            for name, start in starts.items():
                file.seek(start)
                drawn = torch.empty(shapes[name].numel(), dtype=torch.bfloat16, device="cuda")
                drawn.normal_(mean=float("norm" in name), std=0.02, generator=generator)
                for part in drawn.split(len(staging)):
                    file.write(staging[: len(part)].copy_(part).view(torch.uint8).numpy())

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(save, range(4), sorted(set(files.values()))))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    torch.cuda.empty_cache()
    return folder
