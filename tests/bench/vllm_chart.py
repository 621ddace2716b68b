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
        figure = Figure((7.5, 2), layout="constrained")
        axes = figure.subplots()
        streams = [samples[f"small.{name}_arrivals_s"][0] for name in ("fork", "standby")]
        axes.eventplot(streams, lineoffsets=[1, 2], linelengths=0.6, linewidths=0.5, colors=OURS)
        back = median(samples["small.disk_s"])
        axes.barh(0, back, 0.6, color=PEER, alpha=0.3)
        axes.text(
            back / 2, 0, f"the stream fails, and vLLM is back after {back:.0f} s", ha="center", va="center"
        )
        for row, name in enumerate(("fork", "standby"), 1):
            pause = median(samples[f"small.{name}_longest_pause_s"])
            axes.text(streams[row - 1][-1] + 1, row, f"complete, with a pause of {pause:.3g} s", va="center")
        axes.axvline(0, color=INK, linewidth=0.8)
        axes.set_yticks(range(3), ["From disk", "WeightCache, fork", "WeightCache, standby"])
        axes.set(xlabel="Seconds after kill -9. Each mark is a piece of one of 64 streams", xlim=(-1, back))
        axes.tick_params("y", length=0)
        axes.spines[["top", "right", "left"]].set_visible(False)
        figure.savefig(target, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("json", type=Path)
    parser.add_argument("chart", type=Path)
    draw(*vars(parser.parse_args()).values())
