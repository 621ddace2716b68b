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

    def forget_core(self) -> None:
        self._in_core.clear()

    async def note_load(self, adapter: Any) -> None:
        if adapter.load_inplace or adapter.lora_int_id not in self._in_core:
            version = await asyncio.to_thread(_version, adapter.lora_path)
            first = self._first.setdefault(adapter.lora_path, version)
            if version or not first:  # one in a store never has files here
                self._in_core[adapter.lora_int_id] = version

    async def admit(self, entry: Entry) -> str | None:
        """Readies a request for this core, or says why it cannot go there."""
        request = entry.request
        await self.note_load(adapter := request.lora_request)
        if (version := self._in_core.get(adapter.lora_int_id)) is None:
            return f"vLLM's core has died, and the files of the adapter {adapter.lora_name!r} have gone"
        if entry.tokens and entry.adapter_version != version:
            return f"vLLM's core has died, and the adapter {adapter.lora_name!r} has changed"
        if version != (entry.adapter_version or self._first[adapter.lora_path]):
            # The prefix cache knows an adapter only by its name and path.
            request.cache_salt, request.block_hashes = f"{version} {request.cache_salt or ''}", None
        entry.adapter_version = version
        return None


def _version(path: str) -> str:
    """Empty where there are no files."""
    stamps = []
    for file in Path(hook("adapter_folder")(path)).glob("adapter_*"):
        with suppress(OSError):
            stamps.append(Stamp.of(file))
    return digest_of(stamps) if stamps else ""
