"""Draws one stream's way through a crash, from the samples that `make bench-vllm` has saved."""

import argparse
import json
from pathlib import Path
from statistics import median

from matplotlib import rc_context
from matplotlib.figure import Figure

from tests.bench.chart import INK, OURS, PEER, STYLE


def draw(source, target):
    samples = json.loads(source.read_text())
    with rc_context(STYLE):
        figure = Figure((7.5, 2.6), layout="constrained")
        axes = figure.subplots()
        pause, back = samples["small.standby_longest_pause_s"][0], median(samples["small.disk_s"])
        for name, color, words in (
            ("standby", OURS, f"WeightCache: complete,\nwith pauses of at most {pause:.2f} s"),
            ("disk", PEER, f"Plain vLLM: the stream fails,\nand a restart takes {back:.0f} s"),
        ):
            times = samples[f"small.{name}_arrivals_s"][0]
            axes.step(times, range(1, len(times) + 1), where="post", color=color, linewidth=2)
            axes.annotate(words, (times[-1], len(times)), (8, -8), textcoords="offset points", va="top")
        axes.plot(times[-1], len(times), "x", color=PEER, markersize=8, markeredgewidth=2)
        axes.axvline(0, color=INK, linewidth=0.8)
        axes.set(xlabel="Seconds after kill -9", ylabel="Tokens of one stream")
        axes.spines[["top", "right"]].set_visible(False)
        figure.savefig(target, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("json", type=Path)
    parser.add_argument("chart", type=Path)
    draw(*vars(parser.parse_args()).values())
