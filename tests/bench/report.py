"""Prints, saves and judges samples. Each is named by its part, a dot and its row."""

import json
import os
from statistics import median

import torch

from tests.bench import kernels

ROWS = {
    "fill_s": "Fill, safetensors engine (s)",
    "peer_s": "  InstantTensor, with our glibc setting (s)",
    "peer_plain_s": "  the same, without that setting (s)",
    "load_file_s": "  safetensors.torch.load_file (s)",
    "fill_transformers_s": "Load and fill, transformers engine (s)",
    "from_pretrained_s": "  from_pretrained (s)",
    "park_s": "Park (s)",
    "parked_mib": "GPU memory while parked (MiB)",
    "wake_s": "Wake (s)",
    "worker_s": "  its builder's start and end (s)",
    "pinned_s": "The same bytes from pinned memory (s)",
    "builder_mib": "Builder's peak host memory over its imports (MiB)",
    "stage_s": "The Filling stage, with its context (s)",
    "ready_safetensors_s": "Keeper's start to Ready, safetensors engine (s)",
    "ready_transformers_s": "Keeper's start to Ready, transformers engine (s)",
    "keeper_mib": "Keeper's resident host memory (MiB)",
    "vmm_ms": "Attach, vmm (ms)",
    "ipc_ms": "Attach, ipc (ms)",
    "torch_ms": "  torch's per-tensor CUDA IPC (ms)",
    "overhead_vmm_mib": "GPU memory beyond the weights, vmm (MiB)",
    "overhead_ipc_mib": "GPU memory beyond the weights, ipc (MiB)",
    "overhead_torch_mib": "  torch's per-tensor CUDA IPC (MiB)",
    "fork_s": "Kill to first token, by fork (s)",
    "standby_s": "Kill to first token, by standby (s)",
    "attached_s": "  a new process, attached (s)",
    "disk_s": "  a new process, from disk (s)",
    "running_s": "  the same request with no kill (s)",
    "tuned_s": "Tuning, on an empty cache folder (s)",
    "seeded_s": "Tuning, seeded into an empty folder (s)",
    "cached_s": "Tuning, on a filled folder (s)",
    "workspace_mib": "GPU memory that the clean-up frees (MiB)",
    "auto_image_s": "One image, placed by Auto (s)",
    "host_image_s": "  all on the host (s)",
    "resident_image_s": "  all on the GPU, with no cap (s)",
    "estimated_mib": "Auto's estimate of the peak, with the weights (MiB)",
    "auto_peak_mib": "  the engine's peak (MiB)",
    "error_percent": "  the error (%)",
    "host_peak_mib": "  all on the host (MiB)",
    "resident_peak_mib": "  all on the GPU (MiB)",
    **kernels.ROWS,
}
# Ours, its peer, and how many times as fast it must be.
RATIOS = [
    ("fill.fill_s", "fill.peer_s", 1),
    ("fill.fill_s", "fill.peer_plain_s", 1),  # which is the faster depends on the CPU
    ("large.fill_s", "large.peer_s", 1),
    ("fill.fill_s", "fill.load_file_s", 3),
    ("fill.fill_transformers_s", "fill.from_pretrained_s", 2),
    ("cold.fill_s", "cold.peer_s", 1),
    ("attach.vmm_ms", "attach.torch_ms", 3),
    ("many.vmm_ms", "many.torch_ms", 5),
    ("tokens.decode_attached_ms", "tokens.decode_private_ms", 0.99),
    ("restart.fork_s", "restart.disk_s", 15),
    ("wake.wake_s", "wake.pinned_s", 0.8),
    ("auto.auto_image_s", "auto.host_image_s", 1),
]
MEDIAN_LIMITS = {"restart.fork_s": 1, "restart.standby_s": 0.1}
# For every sample, in every part.
LIMITS = {
    "overhead_vmm_mib": 16,
    "keeper_mib": 100,
    "builder_mib": 2048,
    "parked_mib": 16,
    "error_percent": 15,
}


def save(samples, path, **facts):
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "No GPU"
    machine = f"{device}, {len(os.sched_getaffinity(0))} cores, torch {torch.__version__}"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"machine": machine, **facts, "samples": samples}, indent=2))


def show(samples, part):
    print(f"{part:<60}{'median':>9}{'least':>9}{'most':>9}")
    for row, label in ROWS.items():
        if found := samples.get(f"{part}.{row}"):
            print(
                f"  {label:<58}" + "".join(f"{pick(found):>9.3f}" for pick in (median, min, max)), flush=True
            )


def judge(samples):
    """Whether all the targets of the parts that have run are met."""
    results = {}
    for ours, peer, least in RATIOS:
        if ours in samples:
            ratio = median(samples[peer]) / median(samples[ours])
            results[f"{ours} is {ratio:.3f} times as fast as {peer} (target: {least})"] = ratio >= least
    for name, found in samples.items():
        if limit := MEDIAN_LIMITS.get(name):
            results[f"{name} is {median(found):.3f} (target: {limit} or less)"] = median(found) <= limit
        if limit := LIMITS.get(name.partition(".")[2]):
            results[f"{name} reaches {max(found):.1f} (target: {limit} or less)"] = max(found) <= limit
    for text, met in results.items():
        print("met:   " if met else "MISSED:", text)
    return all(results.values())
