"""Stable Diffusion on one cache of three components, each in whichever tier the keeper has it.

With a pipeline that diffusers has saved in $SD:

    weightcache serve $SD/unet --component text_encoder=$SD/text_encoder --component vae=$SD/vae \\
        --tier text_encoder=host --tier vae=host --warmup draw.py:warm_up --workload 262144
    python draw.py "a lighthouse at dusk" --out lighthouse.png
"""

# mypy: allow-untyped-calls
import argparse
import gc
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from diffusers import AutoencoderKL, DDIMScheduler, StableDiffusionPipeline, UNet2DConditionModel
from transformers import CLIPTextConfig, CLIPTextModel, CLIPTokenizer

import weightcache

UNET, TEXT_ENCODER, VAE = COMPONENTS = "model", "text_encoder", "vae"
SIDE_STEP = 8  # the pipeline takes no other sizes


def build(caches: Mapping[str, weightcache.Attachment], folder: Path | None = None) -> Any:
    """`folder` has the tokenizer and the scheduler. By default it is where the keeper found the UNet's."""
    if missing := [name for name in COMPONENTS if name not in caches]:
        raise weightcache.CacheMissError(f"the cache has no {missing[0]!r}; add it with serve's --component")
    folder = folder or Path(os.fsdecode(caches[UNET].manifest.fingerprint.source.path)).parent
    if not (folder / "tokenizer").is_dir():
        raise weightcache.ModelNotFoundError(f"{folder} has no tokenizer; name the pipeline's with --folder")
    configs = {name: dict(caches[name].traits.config or {}) for name in COMPONENTS}
    with torch.device("meta"):
        blanks = {
            UNET: UNet2DConditionModel.from_config(configs[UNET]),
            TEXT_ENCODER: CLIPTextModel(CLIPTextConfig.from_dict(configs[TEXT_ENCODER])),
            VAE: AutoencoderKL.from_config(configs[VAE]),
        }
    models = {name: caches[name].assign(blank).eval() for name, blank in blanks.items()}
    pipeline: Any = StableDiffusionPipeline(
        unet=models[UNET],
        text_encoder=models[TEXT_ENCODER],
        vae=models[VAE],
        tokenizer=CLIPTokenizer.from_pretrained(folder / "tokenizer"),
        scheduler=DDIMScheduler.from_pretrained(folder / "scheduler"),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def draw(pipeline: Any, prompt: str, side: int, steps: int, output_type: str = "pil") -> Any:
    """The same image for the same arguments."""
    seeded = torch.Generator().manual_seed(0)
    options = dict(height=side, width=side, num_inference_steps=steps, output_type=output_type)
    return pipeline(prompt, generator=seeded, **options).images[0]


def warm_up(request: weightcache.WarmUpRequest) -> None:
    """`request.size` counts pixels. The UNet's call runs all three components."""
    if request.component != UNET:
        return
    side = max(round(math.sqrt(request.size) / SIDE_STEP), 1) * SIDE_STEP
    draw(build(request.caches), "a warm-up", side, steps=2, output_type="np")
    gc.collect()  # the next call measures memory afresh


def main() -> None:
    parser = argparse.ArgumentParser(description="Draw an image with the weights that a keeper holds.")
    parser.add_argument("prompt")
    parser.add_argument("--out", type=Path, default=Path("image.png"))
    parser.add_argument("--side", type=int, default=512, help=f"in pixels, a multiple of {SIDE_STEP}")
    parser.add_argument("--steps", type=int, default=25)
    parser.add_argument(
        "--folder", type=Path, help="the pipeline's, if the keeper sees it under another path"
    )
    arguments = parser.parse_args()
    if arguments.side < 1 or arguments.side % SIDE_STEP or arguments.steps < 1:
        parser.error(f"--side takes a positive multiple of {SIDE_STEP}, and --steps 1 or more")
    try:
        caches = {name: weightcache.attach(component=name) for name in COMPONENTS}
        pipeline = build(caches, arguments.folder)
    except weightcache.WeightCacheError as error:
        parser.exit(1, f"{error}\n")
    draw(pipeline, arguments.prompt, arguments.side, arguments.steps).save(arguments.out)
    moved = sum(cache.moved_bytes for cache in caches.values())
    print(f"saved {arguments.out}; {moved / 1e6:.0f} MB of weights came from the host tier")


if __name__ == "__main__":
    main()
