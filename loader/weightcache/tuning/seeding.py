"""Fetches a tuning table from another keeper. Each side proves that it has the token, which never travels."""

import hashlib
import hmac
import json
import os
import secrets
from collections.abc import Mapping

import grpc

from weightcache.errors import UnavailableError
from weightcache.protocol import messages as pb
from weightcache.protocol.services import CHANNEL_OPTIONS, GET_TABLE
from weightcache.protocol.sockets import SEED_TOKEN_VARIABLE

MAX_TABLE_BYTES = 16 << 20
_SECONDS = 5.0
_OPTIONS = {**dict(CHANNEL_OPTIONS), "grpc.max_receive_message_length": MAX_TABLE_BYTES + (1 << 16)}


def own_token() -> bytes:
    return os.environb.get(SEED_TOKEN_VARIABLE.encode(), b"").strip()


def request_proof(token: bytes, request: pb.TableRequest) -> bytes:
    return _proof(token, ["request", request.nonce.hex(), request.table, dict(request.environment)])


def reply_proof(token: bytes, request: pb.TableRequest, reply: pb.TableReply) -> bytes:
    facts = ["reply", request.nonce.hex(), request.table, dict(reply.environment), reply.checksum.hex()]
    return _proof(token, facts)


def _proof(token: bytes, facts: object) -> bytes:
    return hmac.digest(token, json.dumps(facts, sort_keys=True).encode(), "sha256")


def fetch(peer: str, token: bytes, environment: Mapping[str, str], table: str) -> bytes:
    """The peer sends bytes and no name, so it has no say in where they go."""
    if not token:
        raise UnavailableError(f"{SEED_TOKEN_VARIABLE} is not set")
    request = pb.TableRequest(environment=environment, table=table, nonce=secrets.token_bytes(16))
    request.proof = request_proof(token, request)
    with grpc.insecure_channel(f"dns:///{peer}", list(_OPTIONS.items())) as channel:
        try:
            reply: pb.TableReply = GET_TABLE.on(channel)(request, timeout=_SECONDS)
        except grpc.RpcError as error:
            raise UnavailableError(f"{error.code().name}: {(error.details() or '')[:300]}") from None
    if not hmac.compare_digest(reply.proof, reply_proof(token, request, reply)):
        raise UnavailableError("its reply does not prove that it has the token")
    theirs = dict(reply.environment)
    if theirs != environment:
        differences = (
            f"{name} is {theirs.get(name)} there and {environment.get(name)} here"
            for name in sorted(theirs.keys() | environment.keys())
            if theirs.get(name) != environment.get(name)
        )
        raise UnavailableError(f"its environment differs: {'; '.join(differences)}")
    if hashlib.sha256(reply.content).digest() != reply.checksum:
        raise UnavailableError("its table does not match its checksum")
    return reply.content
