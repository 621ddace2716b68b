"""The models of a rank that a builder has started."""

import torch

from weightcache.engines.ranks.builder_link import Build
from weightcache.engines.ranks.files import OutsideFiles
from weightcache.engines.ranks.load import RankLoad
from weightcache.engines.ranks.models import TARGET
from weightcache.engines.replay import recording
from weightcache.protocol.fingerprint import Traits


class Building:
    def __init__(self, rank: int) -> None:
        self._build = Build(rank)
        self._target_name = ""

    def external_bytes(self, load: RankLoad) -> int:
        with self._build.reporting():
            load.check_supported()
            self._build.check_device(load.device)
        return self._build.resident_bytes

    def model(self, load: RankLoad, is_draft: bool) -> torch.nn.Module:
        self.external_bytes(load)
        role = load.draft_role if is_draft else TARGET
        with self._build.reporting():
            if self._build.is_proof:
                return self._build.prove(role, load)
            self._target_name = self._target_name or load.name
            # An MTP draft is in its target's own checkpoint.
            sources = (
                [] if load.name == self._target_name else [OutsideFiles.of(load.name, load.model_config)]
            )
            traits = Traits() if is_draft else load.traits()
            made = recording.record(load.reading(self._build.options["disk"]), may_lack_weights=is_draft)
            sources += [
                OutsideFiles.of(at.model_or_path, at) for at in getattr(made.model, "secondary_weights", ())
            ]
            self._build.publish(role, made, traits, [each.with_digest() for each in sources])
            return made.model
