"""What each release has left for later ones to read."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path

from tests.support.keys import keyed
from tests.support.processes import Keeper
from tests.support.tuning import stand_in
from weightcache.protocol import messages as pb

FOLDER = Path(__file__).with_name("releases")


@dataclass(frozen=True)
class Release:
    path: Path

    def __str__(self):
        return self.path.name

    def bytes(self, name):
        return (self.path / name).read_bytes()

    def json(self, name):
        return json.loads(self.bytes(name))

    def manifest(self, component):
        return pb.Manifest.FromString(self.bytes(f"sockets/{component}.0.manifest"))

    def objects(self):
        return {path.stem: json.loads(path.read_bytes()) for path in sorted(self.path.glob("objects/*.json"))}

    def serve(self, work, sockets, *flags):
        """Today's keeper with that release's command line, on a copy of its inputs and caches."""
        for name in ("inputs", "caches"):
            shutil.copytree(self.path / name, work / name)
        # Its paths go through /proc/self/cwd, and so mean this folder on any machine.
        model, *words = self.json("serve.json")
        env = stand_in(**keyed(), PYTHONDONTWRITEBYTECODE="1")
        return Keeper(model, sockets, *words, *flags, cwd=work, env=env)


RELEASES = [Release(path) for path in sorted(FOLDER.glob("[0-9]*"))]
