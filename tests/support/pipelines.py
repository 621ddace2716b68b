"""A Stable Diffusion pipeline with random weights, made on the spot, and the example that runs it."""

import diffusers
import tokenizers
import torch
import transformers

from tools.sandbox import ROOT

EXAMPLE = ROOT / "deploy/examples/pipeline/draw.py"
_TINY = dict(
    unet=dict(
        block_out_channels=(32, 64),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        layers_per_block=1,
        cross_attention_dim=32,
    ),
    vae=dict(block_out_channels=(32, 32, 32, 32)),
    text=dict(
        vocab_size=514, hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=4
    ),
)
_FULL = dict(
    unet=dict(cross_attention_dim=768),
    vae=dict(block_out_channels=(128, 256, 512, 512), layers_per_block=2),
    text=dict(hidden_size=768, intermediate_size=3072, num_hidden_layers=12, num_attention_heads=12),
)


def save_pipeline(folder, full_size=False, **text_sizes):
    """`full_size` has Stable Diffusion 1.5's shapes in half precision: 1.72, 0.25 and 0.17 GB."""
    sizes, tokenizer = _FULL if full_size else _TINY, _tokenizer()
    ends = {name: getattr(tokenizer, name) for name in ("bos_token_id", "eos_token_id", "pad_token_id")}
    with torch.device("meta"):
        models = dict(
            unet=diffusers.UNet2DConditionModel(sample_size=64, **sizes["unet"]),
            vae=diffusers.AutoencoderKL(
                down_block_types=["DownEncoderBlock2D"] * 4,
                up_block_types=["UpDecoderBlock2D"] * 4,
                sample_size=512,
                **sizes["vae"],
            ),
            text_encoder=transformers.CLIPTextModel(
                transformers.CLIPTextConfig(**sizes["text"] | text_sizes, **ends)
            ),
        )
    generator = torch.Generator().manual_seed(0)
    noise = torch.randn(1 << 26 if full_size else 1 << 18, generator=generator)
    for model in models.values():
        _give_weights(model, noise.half() if full_size else noise, generator)
    diffusers.StableDiffusionPipeline(
        **models,
        tokenizer=tokenizer,
        scheduler=diffusers.DDIMScheduler(
            beta_start=0.00085,
            beta_end=0.012,
            beta_schedule="scaled_linear",
            clip_sample=False,
            steps_offset=1,
        ),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    ).save_pretrained(folder)
    return folder


def serve_arguments(folder):
    return [folder / "unet", *(f"--component={name}={folder / name}" for name in ("text_encoder", "vae"))]


def _give_weights(model, noise, generator):
    """From one stretch of noise, as drawing each is slow. Scaled so that half precision does not overflow."""
    weights = {}
    for name, blank in model.state_dict().items():
        start = torch.randint(len(noise) - blank.numel(), (), generator=generator).item()
        drawn = noise[start : start + blank.numel()].view(blank.shape)
        if blank.dim() > 1:
            weights[name] = drawn * (0.5 * blank[0].numel() ** -0.5)
        else:
            weights[name] = drawn * 0.02 + float(name.endswith("weight"))
    model.load_state_dict(weights, assign=True)


def _tokenizer():
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    words = [*letters, *(f"{each}</w>" for each in letters), "<|startoftext|>", "<|endoftext|>"]
    vocabulary = {word: index for index, word in enumerate(words)}
    return transformers.CLIPTokenizer(vocab=vocabulary, merges=[], model_max_length=77)
