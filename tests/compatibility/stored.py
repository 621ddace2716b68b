"""What each release has left for later ones to read."""

import json
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from tests.support.processes import Keeper
from tests.support.tuning import stand_in
from weightcache.protocol import messages as pb

ROOT = Path(__file__).parents[2]
# The changelog has the words and the function. Only the launcher knew the frames.
RETIRED = re.compile(
    r"\bLaunch\b|LeaseFrame\.(launch|launching|superseded|make_room)\b"
    r"|MakingRoom|LeftToEngine|use_tuned_kernels"
)
FOLDER = Path(__file__).with_name("releases")
# A manifest holds absolute paths. Through this one, they mean the keeper's working folder on any machine.
HERE = "/proc/self/cwd"
SEED_TOKEN = "a token for the recording"


@dataclass(frozen=True)
class Release:
    path: Path

    def __str__(self):
        return self.path.name

    def bytes(self, name):
        return (self.path / name).read_bytes()

    def json(self, name):
        return json.loads(self.bytes(name))

    def lines(self, name):
        return set(self.bytes(name).decode().splitlines())

    def manifest(self, component):
        return pb.Manifest.FromString(self.bytes(f"sockets/{component}.0.manifest"))

    def objects(self):
        return {path.stem: json.loads(path.read_bytes()) for path in sorted(self.path.glob("objects/*.json"))}

    def serve(self, work, sockets, *flags):
        """Today's keeper with that release's command line, on a copy of its inputs and caches."""
        for name in ("inputs", "caches"):
            shutil.copytree(self.path / name, work / name)
        return start_keeper(self.json("serve.json"), work, sockets, *flags)


def start_keeper(words, work, sockets, *flags):
    model, *rest = words
    env = stand_in(WEIGHTCACHE_SEED_TOKEN=SEED_TOKEN, PYTHONDONTWRITEBYTECODE="1")
    return Keeper(model, sockets, *rest, *flags, cwd=work, env=env)


RELEASES = [Release(path) for path in sorted(FOLDER.glob("[0-9]*"))]
