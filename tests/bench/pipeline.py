"""The diffusers example at Stable Diffusion 1.5's size, as an engine under a cap on its GPU's memory."""

import hashlib
import runpy

import torch

import weightcache
from tests.bench import probes
from tests.support.gpu import MIB

SIDE, PROBE_SIDE, STEPS = 512, 384, 10
CAP_BYTES = 4400 * MIB


def save(folder):
    from tests.support import pipelines

    return pipelines.serve_arguments(pipelines.save_pipeline(folder, full_size=True)), pipelines.EXAMPLE


def compare(example, folders, runs):
    """Each keeper's pipeline in turn. Gives seconds, peaks with the weights, and the images' digests."""
    example = runpy.run_path(str(example))
    total = torch.cuda.get_device_properties(0).total_memory
    pipelines, weights = {}, {}
    for kind, folder in folders.items():
        caches = {name: weightcache.attach(folder, component=name) for name in example["COMPONENTS"]}
        pipelines[kind] = example["build"](caches)
        weights[kind] = sum(each.nbytes for each in caches.values() if each.device.type == "cuda")
    samples, images = {}, set()
    for run in range(runs + 1):
        for kind, pipeline in pipelines.items():
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
            torch.cuda.set_per_process_memory_fraction((CAP_BYTES - weights[kind]) / total)
            seconds, image = probes.timed(
                lambda at=pipeline: example["draw"](at, "a test", SIDE, STEPS, "np")
            )
            assert image.std() > 0, "the image is blank, or not a number"
            images.add(hashlib.sha256(image.tobytes()).hexdigest())
            if run:
                samples.setdefault(f"{kind}_s", []).append(seconds)
                peak = torch.cuda.max_memory_reserved() + weights[kind]
                samples.setdefault(f"{kind}_peak_mib", []).append(peak / MIB)
    return samples, images
