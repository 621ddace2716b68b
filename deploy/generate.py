"""Writes the generated files, or with --check fails if any is out of date."""

import argparse
import sys
import tempfile
from pathlib import Path

from grpc_tools import protoc

ROOT = Path(__file__).resolve().parent.parent
PROTOCOL = ROOT / "loader/weightcache/protocol"
NOTICE = "Written by `make generate`. Do not edit."


def protocol_files() -> dict[Path, bytes]:
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch)
        flags = [f"-I{PROTOCOL}", f"--descriptor_set_out={out / 'set'}", f"--pyi_out={out}"]
        if protoc.main(["protoc", *flags, "weightcache.proto", "health.proto"]):
            sys.exit("protoc failed")
        stubs = (out / "weightcache_pb2.pyi").read_text() + (out / "health_pb2.pyi").read_text()
        descriptors = (out / "set").read_bytes()
    # One module holds both files' messages, so their shared preamble must stand once.
    lines = stubs.splitlines(keepends=True)
    imports = dict.fromkeys(line for line in lines if line.startswith("from "))
    body = [line for line in lines if line not in imports and not line.startswith("DESCRIPTOR")]
    stub = "".join([f"# {NOTICE}\n", *imports, *body])
    return {PROTOCOL / "messages.binpb": descriptors, PROTOCOL / "messages.pyi": stub.encode()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true")
    check = parser.parse_args().check
    files = protocol_files()
    stale = [path for path, content in files.items() if not path.exists() or path.read_bytes() != content]
    if check and stale:
        sys.exit(f"run `make generate` to update {', '.join(str(path.relative_to(ROOT)) for path in stale)}")
    for path in stale:
        path.write_bytes(files[path])


if __name__ == "__main__":
    main()
