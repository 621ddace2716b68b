"""Tiny models with random weights: each function gives a config.json and the tensors, by published names.

A tensor's values follow from its name, so every format of a model holds the same weights before rounding.
"""

import torch

from tests.vllm.quantizers import mxfp4, seeded

VOCABULARY = 1024
HIDDEN = 512
INNER = 1024
HEAD = 64
KV_HEADS = 2
EXPERTS = 16  # Online FP8 quantizes the router too, and CUTLASS takes outputs in sixteens.
EXPERT_INNER = 256
LAYERS = ["model.layers.0", "model.layers.1"]
SPECIAL_TOKENS = ["<s>", "</s>", "<image>"]
IMAGE_SIDE = 56
PATCH_SIDE = 14


def random(name, *shape):
    noise = torch.randn(shape, generator=seeded(name))
    if name.endswith("bias"):
        return 0.1 * noise
    if len(shape) == 1:
        return 1 + 0.1 * noise
    # A gain for each tensor and each row makes quantization scales differ.
    gains = 0.5 + 0.5 * torch.rand(len(noise) + 1, *[1] * (noise.dim() - 1), generator=seeded(f"{name} gain"))
    return 1.5 * noise * gains[0] * gains[1:] / noise[0].numel() ** 0.5


def tensors(prefix, shapes):
    named = {f"{prefix}.{name}".lstrip("."): shape for name, shape in shapes.items()}
    return {name: random(name, *shape).bfloat16() for name, shape in named.items()}


def weights(prefix, **shapes):
    return tensors(prefix, {f"{name}.weight": shape for name, shape in shapes.items()})


def biases(layers):
    return tensors("", {name.removesuffix("weight") + "bias": [len(value)] for name, value in layers.items()})


def attention(layer):
    square, narrow = [HIDDEN, HIDDEN], [KV_HEADS * HEAD, HIDDEN]
    return weights(f"{layer}.self_attn", q_proj=square, k_proj=narrow, v_proj=narrow, o_proj=square)


def mlp(prefix, inner=INNER):
    return weights(prefix, gate_proj=[inner, HIDDEN], up_proj=[inner, HIDDEN], down_proj=[HIDDEN, inner])


def experts(layer):
    found = weights(f"{layer}.mlp", gate=[EXPERTS, HIDDEN])
    for expert in range(EXPERTS):
        found |= mlp(f"{layer}.mlp.experts.{expert}", EXPERT_INNER)
    return found


def norms(layer):
    return weights(layer, input_layernorm=[HIDDEN], post_attention_layernorm=[HIDDEN])


def llama_layer(layer):
    return norms(layer) | attention(layer) | mlp(f"{layer}.mlp")


def decoder(architecture, model_type, layers, **settings):
    config = dict(
        architectures=[architecture],
        model_type=model_type,
        dtype="bfloat16",
        vocab_size=VOCABULARY,
        hidden_size=HIDDEN,
        intermediate_size=INNER,
        num_hidden_layers=len(layers),
        num_attention_heads=HIDDEN // HEAD,
        num_key_value_heads=KV_HEADS,
        head_dim=HEAD,
        hidden_act="silu",
        max_position_embeddings=2048,
        rms_norm_eps=1e-5,
        rope_theta=10000.0,
        tie_word_embeddings=False,
        bos_token_id=0,
        eos_token_id=1,
    )
    table = [VOCABULARY, HIDDEN]
    found = weights("model", embed_tokens=table, norm=[HIDDEN]) | weights("", lm_head=table)
    for layer in layers:
        found |= layer
    return config | settings, found


def llama():
    return decoder("LlamaForCausalLM", "llama", [llama_layer(layer) for layer in LAYERS])


def qwen3_attention(layer):
    return norms(layer) | attention(layer) | weights(f"{layer}.self_attn", q_norm=[HEAD], k_norm=[HEAD])


def qwen3():
    return decoder("Qwen3ForCausalLM", "qwen3", [qwen3_attention(at) | mlp(f"{at}.mlp") for at in LAYERS])


def qwen3_moe():
    return decoder(
        "Qwen3MoeForCausalLM",
        "qwen3_moe",
        [qwen3_attention(layer) | experts(layer) for layer in LAYERS],
        num_experts=EXPERTS,
        num_experts_per_tok=2,
        moe_intermediate_size=EXPERT_INNER,
        norm_topk_prob=True,
    )


def gpt_oss_layer(layer):
    linears = attention(layer) | weights(f"{layer}.mlp", router=[EXPERTS, HIDDEN])
    found = norms(layer) | linears | biases(linears) | tensors(layer, {"self_attn.sinks": [HIDDEN // HEAD]})
    for part, shape in dict(
        gate_up_proj=[2 * EXPERT_INNER, HIDDEN], down_proj=[HIDDEN, EXPERT_INNER]
    ).items():
        name = f"{layer}.mlp.experts.{part}"
        stacked = torch.stack([random(f"{name}.{expert}", *shape) for expert in range(EXPERTS)])
        found[f"{name}_blocks"], found[f"{name}_scales"] = mxfp4(stacked)
        found |= tensors("", {f"{name}_bias": [EXPERTS, shape[0]]})
    return found


def gpt_oss():
    kept = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    yarn = dict(rope_type="yarn", factor=2.0, original_max_position_embeddings=1024)
    return decoder(
        "GptOssForCausalLM",
        "gpt_oss",
        [gpt_oss_layer(layer) for layer in LAYERS],
        intermediate_size=EXPERT_INNER,
        num_local_experts=EXPERTS,
        num_experts_per_tok=2,
        attention_bias=True,
        layer_types=["sliding_attention", "full_attention"],
        sliding_window=128,
        swiglu_limit=7.0,
        rope_scaling=yarn | dict(beta_fast=32.0, beta_slow=1.0, truncate=False),
        quantization_config=dict(quant_method="mxfp4", modules_to_not_convert=kept),
    )


def granite_hybrid():
    """A Mamba-2 layer and an attention layer, with the head tied to the embedding."""
    heads, state = INNER // HEAD, 128
    convolved = INNER + 2 * state
    prefix = f"{LAYERS[0]}.mamba"
    mamba = weights(
        prefix, in_proj=[INNER + convolved + heads, HIDDEN], out_proj=[HIDDEN, INNER], norm=[INNER]
    )
    mamba |= weights(prefix, conv1d=[convolved, 1, 4])
    mamba |= tensors(prefix, {"conv1d.bias": [convolved], "A_log": [heads], "D": [heads], "dt_bias": [heads]})
    # Short time steps let the state remember more than a token or two.
    mamba[f"{prefix}.dt_bias"] -= 3
    shared = dict(input_linear=[2 * INNER, HIDDEN], output_linear=[HIDDEN, INNER])
    mixers = zip(LAYERS, [mamba, attention(LAYERS[1])], strict=True)
    config, found = decoder(
        "GraniteMoeHybridForCausalLM",
        "granitemoehybrid",
        [norms(layer) | mixer | weights(f"{layer}.shared_mlp", **shared) for layer, mixer in mixers],
        layer_types=["mamba", "attention"],
        position_embedding_type="nope",
        attention_multiplier=HEAD**-0.5,
        num_local_experts=0,
        num_experts_per_tok=0,
        shared_intermediate_size=INNER,
        mamba_n_heads=heads,
        mamba_d_head=HEAD,
        mamba_d_state=state,
        mamba_n_groups=1,
        mamba_d_conv=4,
        mamba_expand=INNER // HIDDEN,
        mamba_chunk_size=256,
        tie_word_embeddings=True,
    )
    del found["lm_head.weight"]
    return config, found


def deepseek():
    """Latent attention with heads of 128 in prefill, then a dense layer and one with shared experts."""
    heads, rank, query_rank = 16, 512, 256

    def latent(layer):
        return norms(layer) | weights(
            f"{layer}.self_attn",
            q_a_proj=[query_rank, HIDDEN],
            q_a_layernorm=[query_rank],
            q_b_proj=[heads * (64 + 64), query_rank],
            kv_a_proj_with_mqa=[rank + 64, HIDDEN],
            kv_a_layernorm=[rank],
            kv_b_proj=[heads * (64 + 128), rank],
            o_proj=[HIDDEN, heads * 128],
        )

    first, second = LAYERS
    routed = experts(second) | mlp(f"{second}.mlp.shared_experts", EXPERT_INNER)
    correction = f"{second}.mlp.gate.e_score_correction_bias"
    routed[correction] = random(correction, EXPERTS)
    return decoder(
        "DeepseekV3ForCausalLM",
        "deepseek_v3",
        [latent(first) | mlp(f"{first}.mlp"), latent(second) | routed],
        num_attention_heads=heads,
        num_key_value_heads=heads,
        q_lora_rank=query_rank,
        kv_lora_rank=rank,
        qk_nope_head_dim=64,
        qk_rope_head_dim=64,
        v_head_dim=128,
        first_k_dense_replace=1,
        moe_layer_freq=1,
        moe_intermediate_size=EXPERT_INNER,
        n_routed_experts=EXPERTS,
        n_shared_experts=1,
        num_experts_per_tok=2,
        n_group=2,
        topk_group=1,
        topk_method="noaux_tc",
        scoring_func="sigmoid",
        num_nextn_predict_layers=0,
    )


def mimo():
    """Qwen2 with an MTP layer. Its config is Qwen2's, because MiMo's own is remote code."""

    def block(layer):
        biased = {name: value for name, value in attention(layer).items() if "o_proj" not in name}
        return llama_layer(layer) | biases(biased)

    config, found = decoder(
        "MiMoForCausalLM", "qwen2", [block(at) for at in LAYERS], num_nextn_predict_layers=1
    )
    mtp = "model.mtp_layers.0"
    found |= block(mtp) | weights(mtp, input_proj=[HIDDEN, 2 * HIDDEN])
    found |= weights(mtp, token_layernorm=[HIDDEN], hidden_layernorm=[HIDDEN], final_layernorm=[HIDDEN])
    return config, found


def eagle():
    """A draft for `llama` that borrows its target's embedding and head."""
    found = llama_layer("layers.0") | weights("", fc=[HIDDEN, 2 * HIDDEN])
    del found["layers.0.input_layernorm.weight"]
    return decoder("LlamaForCausalLM", "llama", [found])[0], found


def llava():
    """CLIP in front of `qwen3`."""
    text, language = qwen3()
    width, tower = 4 * HEAD, "vision_tower.vision_model"
    square = [width, width]
    biased = weights(tower, pre_layrnorm=[width], post_layernorm=[width])
    for layer in f"{tower}.encoder.layers.0", f"{tower}.encoder.layers.1":
        biased |= weights(layer, layer_norm1=[width], layer_norm2=[width])
        biased |= weights(f"{layer}.self_attn", q_proj=square, k_proj=square, v_proj=square, out_proj=square)
        biased |= weights(f"{layer}.mlp", fc1=[HIDDEN, width], fc2=[width, HIDDEN])
    biased |= weights("multi_modal_projector", linear_1=[HIDDEN, width], linear_2=[HIDDEN, HIDDEN])
    patches = (IMAGE_SIDE // PATCH_SIDE) ** 2
    found = biased | biases(biased) | {f"language_model.{name}": value for name, value in language.items()}
    found |= tensors(tower, {"embeddings.class_embedding": [width]}) | weights(
        f"{tower}.embeddings",
        patch_embedding=[width, 3, PATCH_SIDE, PATCH_SIDE],
        position_embedding=[patches + 1, width],
    )
    vision = dict(
        model_type="clip_vision_model",
        hidden_size=width,
        intermediate_size=HIDDEN,
        num_hidden_layers=2,
        num_attention_heads=width // HEAD,
        image_size=IMAGE_SIDE,
        patch_size=PATCH_SIDE,
    )
    config = dict(
        architectures=["LlavaForConditionalGeneration"],
        model_type="llava",
        dtype="bfloat16",
        text_config=text,
        vision_config=vision,
        image_token_index=SPECIAL_TOKENS.index("<image>"),
        image_seq_length=patches,
        vision_feature_layer=-1,
        vision_feature_select_strategy="default",
        tie_word_embeddings=False,
    )
    return config, found


def deep_model():
    """With fewer layers, a GPU would hold millions of blocks of KV cache."""
    layers = [f"model.layers.{each}" for each in range(32 if torch.cuda.is_available() else 2)]
    return decoder("Qwen3ForCausalLM", "qwen3", [qwen3_attention(at) | mlp(f"{at}.mlp") for at in layers])
