"""Draws the benchmarks' chart from the samples that `make bench` has saved."""

import argparse
import json
from pathlib import Path
from statistics import median

from matplotlib import rc_context
from matplotlib.figure import Figure

OURS, PEER, INK = "#1f6feb", "#8c959f", "#1f2328"
STYLE = {"svg.fonttype": "none", "svg.hashsalt": "fixed", "font.size": 10, "text.color": INK}
PANELS = {
    "From kill -9 to the first token (s)": [
        ("WeightCache, standby", "restart.standby_s"),
        ("WeightCache, fork", "restart.fork_s"),
        ("A new process, from disk", "restart.disk_s"),
    ],
    "Attach (ms)": [("WeightCache", "attach.vmm_ms"), ("torch's CUDA IPC", "attach.torch_ms")],
    "Fill from a warm page cache (s)": [
        ("WeightCache, with digests", "fill.fill_s"),
        ("InstantTensor, with our glibc setting", "fill.peer_s"),
        ("InstantTensor, without it", "fill.peer_plain_s"),
        ("from_pretrained", "fill.from_pretrained_s"),
        ("safetensors' load_file", "fill.load_file_s"),
    ],
}


def draw(source, target):
    """False if no part that it shows has run."""
    report = json.loads(source.read_text())
    samples = report["samples"]
    panels = {title: bars for title, bars in PANELS.items() if all(name in samples for _, name in bars)}
    if not panels:
        return False
    heights = list(map(len, panels.values()))
    with rc_context(STYLE):
        figure = Figure((7.5, 0.3 * sum(heights) + 0.4 * len(heights) + 0.3), layout="constrained")
        places = figure.subplots(len(panels), squeeze=False, height_ratios=heights)[:, 0]
        for axes, (title, bars) in zip(places, panels.items(), strict=True):
            labels, values = [label for label, _ in bars], [median(samples[name]) for _, name in bars]
            colours = [OURS if label.startswith("WeightCache") else PEER for label in labels]
            axes.bar_label(axes.barh(labels, values, 0.7, color=colours), fmt="%.3g", padding=4)
            axes.set_title(title, loc="left", fontsize=10, fontweight="bold")
            axes.set(xticks=[], xlim=(0, 1.1 * max(values)))
            axes.invert_yaxis()
            axes.tick_params(length=0)
            axes.spines[["top", "right", "bottom"]].set_visible(False)
        figure.supxlabel(f"Medians for an 8B-shaped model. {report['machine']}", fontsize=8)
        figure.savefig(target, metadata={"Date": None, "Creator": None})
    return True


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("json", type=Path)
    parser.add_argument("chart", type=Path)
    raise SystemExit(
        None if draw(*vars(parser.parse_args()).values()) else "it holds none of the chart's parts"
    )
