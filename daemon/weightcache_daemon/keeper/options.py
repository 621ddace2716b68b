"""What `weightcache serve` asks of a keeper, beside the components to load."""

from dataclasses import dataclass, field

from weightcache.protocol.sockets import SocketDir
from weightcache_daemon.keeper.servers.peers import AllowedUsers
from weightcache_daemon.settings import NodePlace, Parking, WarmUp


@dataclass(frozen=True)
class KeeperOptions:
    folder: SocketDir
    warm_up: WarmUp
    access: AllowedUsers = field(default_factory=AllowedUsers)
    may_release: bool = True
    status_address: str | None = None
    health_address: str | None = None
    http_address: str | None = None
    drain_seconds: float = 0.0
    linger_seconds: float = 0.0
    parking: Parking = field(default_factory=Parking)
    place: NodePlace = field(default_factory=NodePlace)
