"""Writes the generated files, or with --check fails if any is out of date."""

import argparse
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import yaml
from grpc_tools import protoc

from weightcache_operator.api import crd
from weightcache_operator.api.names import Object
from weightcache_operator.api.types import Spec, Status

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


def crd_files() -> dict[Path, bytes]:
    def text(definition: Object) -> bytes:
        return f"# {NOTICE}\n{yaml.safe_dump(definition, sort_keys=False, width=110)}".encode()

    # A template, so that upgrades update it; kept, so that an uninstall deletes no WeightCache.
    kept = crd.definition()
    kept["metadata"]["annotations"] = {"helm.sh/resource-policy": "keep"}
    return {
        ROOT / "deploy/crd.yaml": text(crd.definition()),
        ROOT / "charts/weightcache/templates/crd.yaml": text(kept),
    }


def reference_page() -> dict[Path, bytes]:
    def rows(schema: Object, prefix: str) -> Iterator[str]:
        for name, field in schema.get("properties", {}).items():
            kind = ", ".join(f"`{choice}`" for choice in field.get("enum", ()) if choice) or field["type"]
            if "maximum" in field:
                kind += f", {field['minimum']} to {field['maximum']}"
            default = "required" if name in schema.get("required", ()) else field.get("default", "")
            default = "" if default == {} else default
            yield f"| `{prefix}{name}` | {kind} | {default} | {field['description']} |"
            yield from rows(field.get("items", field), f"{prefix}{name}{'[]' if 'items' in field else ''}.")

    lines = [f"<!-- {NOTICE} -->", "# The WeightCache resource", "", "`weightcache.io/v1alpha1`, namespaced."]
    for record in (Spec, Status):
        lines += [
            "",
            f"## {record.__name__}",
            "",
            "| Field | Type | Default | Meaning |",
            "|---|---|---|---|",
        ]
        lines += rows(crd.schema_of(record), "")
    return {ROOT / "docs/api.md": "\n".join([*lines, ""]).encode()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true")
    check = parser.parse_args().check
    files = protocol_files() | crd_files() | reference_page()
    stale = [path for path, content in files.items() if not path.exists() or path.read_bytes() != content]
    if check and stale:
        sys.exit(f"run `make generate` to update {', '.join(str(path.relative_to(ROOT)) for path in stale)}")
    for path in stale:
        path.write_bytes(files[path])


if __name__ == "__main__":
    main()
