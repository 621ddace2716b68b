"""Records this release's fixtures: python -m tests.compatibility.record"""

import argparse
import base64
import json
import logging
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import tomllib

from tests.compatibility import objects, surface, wire
from tests.compatibility.recording import record_keepers, write
from tests.compatibility.samples import plain, samples
from tests.compatibility.stored import FOLDER, ROOT
from tests.compatibility.surface.protocol import public_messages
from weightcache.protocol import messages as pb
from weightcache.protocol.framing import MAX_LEASE_FRAME, FrameSocket
from weightcache_operator.api.types import Spec
from weightcache_operator.specs.wiring import spec_hash


def this_release():
    return tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]


def objection(target, replace, repository=ROOT):
    if not target.exists():
        return None
    if not replace:
        return f"{target.name} is recorded already; raise the version, or if it is not out yet pass --replace"
    command = ["git", "-C", repository, "tag", "--list", target.name, f"v{target.name}"]
    if tags := subprocess.run(command, capture_output=True, text=True, check=True).stdout.split():
        return f"{target.name} is out, as the tag {tags[0]}, so its recording must stay; raise the version"
    return None


def record_objects(out):
    stored = {name: objects.as_stored(name) for name in objects.SPECS}
    if unused := objects.unused_fields(surface.PARTS["crd"](), stored.values()):
        sys.exit(f"no object sets {', '.join(unused)}; add that to tests/compatibility/objects.py")
    for name, body in stored.items():
        write(out / f"objects/{name}.json", body)
    hashes = {name: spec_hash(Spec.model_validate(body["spec"])) for name, body in stored.items()}
    write(out / "spec-hashes.json", hashes)


def record_messages(out):
    """One a line. A lease frame is as it crosses the socket."""
    lines = []
    for descriptor in (each for each in public_messages() if not each.containing_type):
        for name, message in samples(getattr(pb, descriptor.name)).items():
            sent = _as_sent(message) if descriptor.name == "LeaseFrame" else message.SerializeToString()
            lines.append({"name": name, "bytes": base64.b64encode(sent).decode(), "values": plain(message)})
    write(out / "wire/messages.jsonl", "".join(f"{json.dumps(line)}\n" for line in lines).encode())


def _as_sent(frame):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        FrameSocket(ours, pb.LeaseFrame, MAX_LEASE_FRAME).send(frame)
        return wire.receive(theirs)[0]


def record_surface(out):
    for name, describe in surface.PARTS.items():
        write(out / f"surface/{name}.txt", "".join(f"{line}\n" for line in sorted(set(describe()))).encode())


def main(words=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replace", action="store_true", help="record again a release that has no tag yet")
    target = FOLDER / this_release()
    if refusal := objection(target, parser.parse_args(words).replace):
        sys.exit(refusal)
    logging.getLogger("weightcache").setLevel(logging.ERROR)  # a loader is made to lose its keeper
    with tempfile.TemporaryDirectory() as scratch:  # so that a failure leaves the last recording whole
        out = Path(scratch, "release")
        for record in (record_objects, record_surface, record_messages, record_keepers):
            record(out)
        shutil.rmtree(target, ignore_errors=True)
        shutil.copytree(out, target)
    print(f"recorded {target.relative_to(ROOT)}")


if __name__ == "__main__":
    main()
