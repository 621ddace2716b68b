"""What a keeper tells its builder, on the command line."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass

from weightcache.protocol import messages as pb
from weightcache_daemon.settings import Settings

MAX_REPORT_BYTES = 1 << 30


@dataclass(frozen=True)
class Offer:
    """Segments that an engine has handed back, and the manifest that an earlier keeper saved for them."""

    manifest_path: str
    descriptors: Sequence[int]


@dataclass(frozen=True)
class Job:
    settings: Settings
    generation: str
    component: str
    rank: int
    offer: Offer | None = None

    @property
    def key(self) -> pb.ShardKey:
        return pb.ShardKey(generation=self.generation, component=self.component, rank=self.rank)

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> Job:
        fields = json.loads(text)
        settings, offer = fields.pop("settings"), fields.pop("offer")
        return cls(Settings(**settings), offer=offer and Offer(**offer), **fields)
