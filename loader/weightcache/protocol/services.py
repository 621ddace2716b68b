"""The gRPC methods, declared once for clients and the server."""

from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from google.protobuf.message import Message

from weightcache.protocol import messages as pb

RequestT = TypeVar("RequestT", bound=Message)
ReplyT = TypeVar("ReplyT", bound=Message)

# Health service names. The empty name, which most clients ask for, means readiness.
# The type of each of a keeper's conditions is a name too.
LIVENESS = "liveness"
READINESS = "readiness"

CHANNEL_OPTIONS = (
    ("grpc.max_receive_message_length", -1),  # a manifest grows with its tensor count
    ("grpc.enable_http_proxy", 0),  # keepers are on this node or in this cluster
    # A new channel would inherit the last one's back-off, or its keeper, as /proc/self/fd/N can mean any.
    ("grpc.use_local_subchannel_pool", 1),
)


@dataclass(frozen=True)
class Method(Generic[RequestT, ReplyT]):
    service: str
    name: str
    request: type[RequestT]
    reply: type[ReplyT]
    streams: bool = False

    def on(self, channel: Any) -> Any:
        """This method as a callable on a synchronous or an asyncio channel."""
        bind = channel.unary_stream if self.streams else channel.unary_unary
        return bind(f"/{self.service}/{self.name}", self.request.SerializeToString, self.reply.FromString)


GET_MANIFEST = Method("weightcache.v1.Keeper", "GetManifest", pb.ManifestRequest, pb.ManifestReply)
GET_NAMESPACES = Method("weightcache.v1.Keeper", "GetNamespaces", pb.NamespacesRequest, pb.Namespaces)
GET_STATUS = Method("weightcache.v1.Monitor", "GetStatus", pb.StatusRequest, pb.Status)
WATCH_STATUS = Method("weightcache.v1.Monitor", "WatchStatus", pb.StatusRequest, pb.Status, streams=True)
HOLD = Method("weightcache.v1.Monitor", "Hold", pb.HoldRequest, pb.HoldReply, streams=True)
GET_TABLE = Method("weightcache.v1.Seeder", "GetTable", pb.TableRequest, pb.TableReply)
MEET = Method("weightcache.v1.Rendezvous", "Meet", pb.MeetRequest, pb.MeetReply)
CHECK_HEALTH = Method("grpc.health.v1.Health", "Check", pb.HealthCheckRequest, pb.HealthCheckResponse)
WATCH_HEALTH = Method(
    "grpc.health.v1.Health", "Watch", pb.HealthCheckRequest, pb.HealthCheckResponse, streams=True
)
