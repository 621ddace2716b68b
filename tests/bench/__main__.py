"""Fill, attach, restarts, memory and tuning on a GPU, each beside its peers."""

import argparse
import sys
import tempfile
import traceback
from importlib.util import find_spec
from pathlib import Path

import torch

from tests.bench import report


def main():
    if not torch.cuda.is_available():
        return "the benchmarks need an NVIDIA GPU with 80 GB, and a CUDA build of torch"
    if missing := [name for name in ("instanttensor", "matplotlib") if not find_spec(name)]:
        return f"the benchmarks need {' and '.join(missing)}; pip install '.[bench]'"
    from tests.bench import chart
    from tests.bench.parts import PARTS, Bench

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--json", type=Path, default=Path("build/bench.json"))
    parser.add_argument("--model", type=Path, help="a folder of its own, to keep the 8B-shaped model in")
    arguments, failed = parser.parse_args(), []
    with tempfile.TemporaryDirectory(prefix="wc") as scratch:
        bench = Bench(Path(scratch), arguments.runs, arguments.model)
        for part in arguments.parts:
            try:
                bench.run(part)
            except Exception:  # the other parts may still work
                traceback.print_exc()
                failed.append(part)
            report.show(bench.samples, part)
            report.save(bench.samples, arguments.json, instanttensor=bench.peer_settings)
    chart.draw(arguments.json, arguments.json.with_suffix(".svg"))
    whole = {name: each for name, each in bench.samples.items() if name.partition(".")[0] not in failed}
    all_met = report.judge(whole)
    return f"failed: {', '.join(failed)}" if failed else not all_met


if __name__ == "__main__":
    sys.exit(main())
