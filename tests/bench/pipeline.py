"""The diffusers example, as an engine on a GPU whose memory is capped."""

import hashlib
import runpy
from collections import defaultdict
from functools import partial

import torch

import weightcache
from tests.bench import probes
from tests.support.gpu import MIB

SIDE, PROBE_SIDE, STEPS = 512, 384, 10
CAP_BYTES = 5 << 30
UNCAPPED = "resident"


def save(folder):
    """Stable Diffusion 1.5's shapes, with a text encoder about as large as the UNet, as in newer models."""
    from tests.support import pipelines

    pipelines.save_pipeline(folder, full_size=True, num_hidden_layers=96)
    return pipelines.serve_arguments(folder), pipelines.EXAMPLE


def compare(example, folders, runs):
    """Each keeper's pipeline in turn. Gives seconds and peaks with the weights, and the images' digests."""
    example = runpy.run_path(str(example))
    total = torch.cuda.get_device_properties(0).total_memory
    draws, weights = {}, {}
    for kind, folder in folders.items():
        caches = {name: weightcache.attach(folder, component=name) for name in example["COMPONENTS"]}
        draws[kind] = partial(example["draw"], example["build"](caches), "a test", SIDE, STEPS, "np")
        weights[kind] = sum(each.nbytes for each in caches.values() if each.device.type == "cuda")
    samples, images = defaultdict(list), defaultdict(set)
    for run in range(runs + 1):
        for kind, draw in draws.items():
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
            room = total if kind == UNCAPPED else CAP_BYTES - weights[kind]
            torch.cuda.set_per_process_memory_fraction(room / total)
            seconds, image = probes.timed(draw)
            assert image.std() > 0, "the image is blank, or not a number"
            images[hashlib.sha256(image.tobytes()).hexdigest()].add(kind)
            if run:
                samples[f"{kind}_image_s"].append(seconds)
                samples[f"{kind}_peak_mib"].append((torch.cuda.max_memory_reserved() + weights[kind]) / MIB)
    return samples, images
