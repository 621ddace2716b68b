"""Fetches a tuning table from another keeper."""

from collections.abc import Mapping

import grpc

from weightcache.errors import UnavailableError
from weightcache.protocol import messages as pb
from weightcache.protocol.services import CHANNEL_OPTIONS, GET_TABLE
from weightcache.protocol.tls import PEM_VARIABLE, TLS_OPTIONS, Identity

MAX_TABLE_BYTES = 16 << 20
_SECONDS = 5.0
_OPTIONS = {
    **dict(CHANNEL_OPTIONS + TLS_OPTIONS),
    "grpc.max_receive_message_length": MAX_TABLE_BYTES + (1 << 16),
}


def fetch(peer: str, environment: Mapping[str, str], table: str) -> bytes:
    """The peer sends bytes and no name, so it has no say in where they go."""
    if not (identity := Identity.own()):
        raise UnavailableError(f"{PEM_VARIABLE} is not set")
    request = pb.TableRequest(environment=environment, table=table)
    credentials = grpc.ssl_channel_credentials(*identity.parts)
    with grpc.secure_channel(f"dns:///{peer}", credentials, list(_OPTIONS.items())) as channel:
        try:
            reply: pb.TableReply = GET_TABLE.on(channel)(request, timeout=_SECONDS)
        except grpc.RpcError as error:
            raise UnavailableError(f"{error.code().name}: {(error.details() or '')[:300]}") from None
    theirs = dict(reply.environment)
    if theirs != environment:
        differences = (
            f"{name} is {theirs.get(name)} there and {environment.get(name)} here"
            for name in sorted(theirs.keys() | environment.keys())
            if theirs.get(name) != environment.get(name)
        )
        raise UnavailableError(f"its environment differs: {'; '.join(differences)}")
    return reply.content
