"""Each core reads a LoRA adapter's files for itself, and they may have changed since the last core did."""

from __future__ import annotations

import asyncio
from contextlib import suppress
from pathlib import Path
from typing import Any

from weightcache.checkpoint.stamps import Stamp, digest_of
from weightcache.engines.vllm.hooks import hook
from weightcache.engines.vllm.takeover.ledger import Entry


class Adapters:
    def __init__(self) -> None:
        # Versions: the first that each path had, and by id those that this core has read.
        self._first: dict[str, str] = {}
        self._in_core: dict[int, str] = {}
        # A load in place can give an id another path, while open requests still name the last.
        self._paths: dict[int, str] = {}

    def forget_core(self) -> None:
        self._in_core.clear()

    async def note_load(self, adapter: Any) -> None:
        self._paths[adapter.lora_int_id] = adapter.lora_path
        if adapter.load_inplace or adapter.lora_int_id not in self._in_core:
            version = await asyncio.to_thread(_version, adapter.lora_path)
            first = self._first.setdefault(adapter.lora_path, version)
            if version or not first:  # one in a store never has files here
                self._in_core[adapter.lora_int_id] = version

    async def admit(self, entry: Entry) -> str | None:
        """Readies a request for this core, or says why it cannot go there."""
        request, adapter = entry.request, entry.request.lora_request
        changed = f"vLLM's core has died, and the adapter {adapter.lora_name!r} has changed"
        if self._paths.get(adapter.lora_int_id, adapter.lora_path) == adapter.lora_path:
            await self.note_load(adapter)
        elif entry.tokens or adapter.lora_int_id not in self._in_core:
            return changed
        if (version := self._in_core.get(adapter.lora_int_id)) is None:
            return f"vLLM's core has died, and the files of the adapter {adapter.lora_name!r} have gone"
        if entry.tokens and entry.adapter_version != version:
            return changed
        if version != (entry.adapter_version or self._first.get(adapter.lora_path)):
            # The prefix cache knows an adapter only by its name and path.
            request.cache_salt, request.block_hashes = f"{version} {request.cache_salt or ''}", None
        entry.adapter_version = version
        return None


def _version(path: str) -> str:
    """Empty where there are no files."""
    # vLLM takes a missing relative path for a hub's name, and lets some of the hub's errors through.
    with suppress(Exception):
        if files := [*Path(hook("adapter_folder")(path)).glob("adapter_*")]:
            return digest_of(map(Stamp.of, files))
    return ""
