"""Gives this keeper's tuning tables to other keepers."""

import asyncio
from pathlib import Path
from typing import Any

import grpc

from weightcache.protocol import messages as pb
from weightcache.tuning.caches import CacheDir
from weightcache.tuning.seeding import MAX_TABLE_BYTES
from weightcache_daemon.keeper.state import State


async def get_table(state: State, folder: CacheDir, request: pb.TableRequest, context: Any) -> pb.TableReply:
    tunings = (shard.manifest.preparation.tuning for shard in state.shards.values())
    # Only what its own shards name, so no name from a request becomes a path.
    holding = [tuning for tuning in tunings if request.table in tuning.tables]
    if not holding:
        await context.abort(grpc.StatusCode.NOT_FOUND, "it has no table for these shapes and token counts")
    tuning = max(holding, key=lambda each: each.environment == request.environment)
    reply = pb.TableReply(environment=tuning.environment)
    if tuning.environment == request.environment:
        try:
            reply.content = await asyncio.to_thread(_read, folder.table(tuning.environment, request.table))
        except OSError as error:
            await context.abort(grpc.StatusCode.NOT_FOUND, f"it cannot read its table: {error.strerror}")
        if len(reply.content) > MAX_TABLE_BYTES:
            await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "its table is over the size limit")
    return reply


def _read(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(MAX_TABLE_BYTES + 1)
