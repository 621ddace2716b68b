"""Show each component's size and where it would live on a GPU, without loading any weights."""

import argparse
import json
import re
from collections.abc import Iterator
from typing import Any

from weightcache.errors import DeviceError, SettingsError
from weightcache.memory import devices
from weightcache.memory.transports import DEVICE_KINDS
from weightcache.protocol.status import Tier, format_bytes, printable
from weightcache_daemon.cli import components
from weightcache_daemon.cli.arguments import size
from weightcache_daemon.cli.forecast.headers import read_headers
from weightcache_daemon.cli.forecast.places import Forecast, SizedComponent, forecast
from weightcache_daemon.cli.forecast.sizes import size_of
from weightcache_daemon.settings import Settings

NAME = "plan"
EXAMPLE = "weightcache plan ./denoiser --component encoder=./encoder --tier encoder=auto --gpu-memory 24GiB"


def size_or_zero(text: str) -> int:
    return 0 if re.fullmatch(r"0+(\.0+)?([KMGT]i?)?B?", text, re.I) else size(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    components.add_arguments(parser)
    add = parser.add_argument
    add(
        "--gpu-memory",
        type=size,
        metavar="BYTES",
        help="the size of each GPU, such as 24GiB (default: that of the first GPU here)",
    )
    add(
        "--peak",
        type=size_or_zero,
        metavar="BYTES",
        help="the activations' peak, as the log of an earlier auto placement reports it (default: none)",
    )
    add("--json", action="store_true", help="print one JSON object")


def run(arguments: argparse.Namespace) -> int:
    settings = components.settings_from(arguments)
    _check(settings[0])
    capacity = arguments.gpu_memory or _first_gpu_bytes()
    sized = [SizedComponent(each, size_of(each, read_headers(each))) for each in settings]
    found = forecast(sized, capacity, arguments.peak)
    text = json.dumps(_as_json(found), indent=2) if arguments.json else _as_text(found)
    print(*map(printable, text.split("\n")), sep="\n", flush=True)
    if not found.fits:
        raise DeviceError(_shortfall(found), reason=DeviceError.OUT_OF_MEMORY)
    return 0


def _check(settings: Settings) -> None:
    if "cpu" in (settings.device, DEVICE_KINDS.get(settings.transport)):
        raise SettingsError("a plan is for a GPU, not for host memory alone; drop --device and --transport")


def _first_gpu_bytes() -> int:
    if devices.present_kind() != "cuda":
        raise DeviceError(
            "there is no GPU here to plan for; give one's size, as --gpu-memory 24GiB", reason="NoGPU"
        )
    return devices.facts(devices.choose("cuda", 1)[0]).capacity_bytes


def _shortfall(found: Forecast) -> str:
    peak, has = found.peak_bytes or 0, format_bytes(found.capacity_bytes)
    if peak >= found.capacity_bytes:
        return f"--peak is {format_bytes(peak)} and the GPU has {has}; use a larger GPU or a smaller workload"
    names = " and ".join(each.name for each in found.on_gpu)
    beside = f" beside a peak of {format_bytes(peak)}" if peak else ""
    steps = "use --tier host or auto, a smaller --dtype, --tensor-parallel or a larger GPU"
    if all(each.size.rank_bytes + peak <= found.capacity_bytes for each in found.on_gpu):
        steps = f"each fits alone, so let them take turns with serve's --parking, or {steps}"
    return (
        f"the weights of {names} need {format_bytes(found.weights_bytes)}{beside} on a GPU that has {has}, "
        f"which is {format_bytes(found.used_bytes - found.capacity_bytes)} too little; {steps}"
    )


def _as_json(found: Forecast) -> dict[str, Any]:
    return {
        "fits": found.fits,
        "components": [
            {
                "name": each.name,
                "model": each.settings.model,
                "ranks": each.settings.ranks,
                "bytes_per_rank": each.size.rank_bytes,
                "estimated": bool(each.size.doubts),
                "tier": each.settings.tier,
                "placement": found.placement(each),
            }
            for each in found.components
        ],
        "gpu": {
            "capacity_bytes": found.capacity_bytes,
            "weights_bytes": found.weights_bytes,
            "peak_bytes": found.peak_bytes,
            "reserve_bytes": found.reserve_bytes,
            "left_bytes": found.left_bytes,
        },
        "host": {
            "placed_bytes": found.host_bytes,
            "starting_bytes": found.starting_host_bytes,
            "parked_bytes": found.parked_host_bytes,
        },
        "notes": list(_notes(found)),
    }


def _as_text(found: Forecast) -> str:
    totals = "\n".join(f"{label + ':':<13}{value}" for label, value in _totals(found).items())
    return "\n\n".join(filter(None, (_table(found), totals, "\n".join(_notes(found)))))


def _table(found: Forecast) -> str:
    rows = [("COMPONENT", "PER RANK", "RANKS", "TIER", "PLACEMENT")]
    for each in found.components:
        rank_size = ("~" if each.size.doubts else "") + format_bytes(each.size.rank_bytes)
        rows.append(
            (each.name, rank_size, str(each.settings.ranks), each.settings.tier, found.placement(each))
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _totals(found: Forecast) -> dict[str, str]:
    left = format_bytes(found.left_bytes)
    if not found.fits:
        left = f"nothing: {format_bytes(found.used_bytes - found.capacity_bytes)} too little"
    elif found.left_bytes < 0:
        left = f"nothing, and {format_bytes(-found.left_bytes)} of the reserve is taken"
    host = [format_bytes(found.host_bytes)]
    if found.starting_host_bytes > found.host_bytes:
        host.append(f"{format_bytes(found.starting_host_bytes)} while starting")
    if found.parked_host_bytes > found.host_bytes:
        host.append(f"{format_bytes(found.parked_host_bytes)} if all is parked")
    return {
        "GPU memory": format_bytes(found.capacity_bytes),
        "Weights": format_bytes(found.weights_bytes),
        "Peak": "none counted" if found.peak_bytes is None else format_bytes(found.peak_bytes),
        "Reserve": format_bytes(found.reserve_bytes),
        "Left": left,
        "Host memory": "; ".join(host),
    }


def _notes(found: Forecast) -> Iterator[str]:
    for each in found.components:
        if each.size.doubts:
            yield f"The size of {each.name} is an estimate: {'; '.join(each.size.doubts)}."
        if each.size.quantized and any(other.settings.tier == Tier.AUTO for other in found.components):
            yield f"Auto promotes nothing, as {each.name} is quantized."
    if any(each.settings.ranks > 1 for each in found.components):
        yield "Each rank is taken to have its own GPU. The figures are for the fullest."
    if found.peak_bytes is None:
        yield "No activations are counted: serve measures their peak for Auto. To count it, give --peak."
    if any(each.settings.tier == Tier.AUTO for each in found.components):
        yield "serve needs --warmup and --workload to promote, and may choose otherwise once it has measured."
