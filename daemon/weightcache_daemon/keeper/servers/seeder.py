"""Gives this keeper's tuning tables to others that have its token."""

import asyncio
import hashlib
import hmac
from pathlib import Path
from typing import Any

import grpc

from weightcache.protocol import messages as pb
from weightcache.tuning.caches import CacheDir
from weightcache.tuning.seeding import MAX_TABLE_BYTES, reply_proof, request_proof
from weightcache_daemon.keeper.state import State


class Seeder:
    def __init__(self, state: State, folder: CacheDir, token: bytes) -> None:
        self._state = state
        self._folder = folder
        self._token = token

    async def get_table(self, request: pb.TableRequest, context: Any) -> pb.TableReply:
        if not self._token:
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, "it has no seed token")
        if not hmac.compare_digest(request.proof, request_proof(self._token, request)):
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, "its seed token is another")
        tunings = (shard.manifest.preparation.tuning for shard in self._state.shards.values())
        # Only what its own shards name, so no name from a request becomes a path.
        holding = [tuning for tuning in tunings if request.table in tuning.tables]
        if not holding:
            await context.abort(
                grpc.StatusCode.NOT_FOUND, "it has no table for these shapes and token counts"
            )
        tuning = max(holding, key=lambda each: each.environment == request.environment)
        reply = pb.TableReply(environment=tuning.environment)
        if tuning.environment == request.environment:
            try:
                reply.content = await asyncio.to_thread(
                    _read, self._folder.table(tuning.environment, request.table)
                )
            except OSError as error:
                await context.abort(grpc.StatusCode.NOT_FOUND, f"it cannot read its table: {error.strerror}")
            if len(reply.content) > MAX_TABLE_BYTES:
                await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "its table is over the size limit")
        reply.checksum = hashlib.sha256(reply.content).digest()
        reply.proof = reply_proof(self._token, request, reply)
        return reply


def _read(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(MAX_TABLE_BYTES + 1)
