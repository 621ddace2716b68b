"""A stand-in for NVML. A GPU is full while more stand-in engines run than `room` says."""

import json
import os
from types import SimpleNamespace

from engines import SCRIPT

NVMLError = OSError


def _memory(_):
    room = int((SCRIPT / "room").read_text())
    records = [json.loads(line) for line in (SCRIPT / f"log-{os.getuid()}").read_text().splitlines()]
    running = sum(each["kind"] == "engine" and os.path.exists(f"/proc/{each['pid']}") for each in records)
    return SimpleNamespace(free=1 << 20 if running > room else 1 << 40)


def __getattr__(name):
    return _memory if name == "nvmlDeviceGetMemoryInfo" else lambda *_: None
