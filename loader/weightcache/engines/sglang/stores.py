"""The ranks of a build on one node meet in a file, since torch's TCP store listens on every address."""

from __future__ import annotations

import os
from typing import Any

FOLDER_VARIABLE = "WEIGHTCACHE_SGLANG_STORES"


def keep_in(folder: str) -> None:
    """SGLang's own setting names one store, and each data-parallel copy needs its own."""
    import torch.distributed as dist

    usual = dist.init_process_group

    def init_process_group(
        backend: Any = None, init_method: str | None = None, *rest: Any, **named: Any
    ) -> Any:
        if init_method and init_method.startswith("tcp://"):
            init_method = f"file://{os.path.join(folder, init_method.rpartition(':')[2])}"
        return usual(backend, init_method, *rest, **named)

    dist.init_process_group = init_process_group
