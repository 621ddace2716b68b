"""Writes the generated files, or with --check fails if any is out of date."""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import yaml
from grpc_tools import protoc

from tools import reference
from tools.sandbox import ROOT, CannotRunError, chart, programs
from weightcache_operator.api import crd
from weightcache_operator.api.names import Object

PROTOCOL = ROOT / "loader/weightcache/protocol"
NAMESPACE = "weightcache-system"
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


def yaml_text(*objects: Object) -> bytes:
    return f"# {NOTICE}\n{yaml.safe_dump_all(objects, sort_keys=False, width=110)}".encode()


def crd_files() -> dict[Path, bytes]:
    # A template, so that upgrades update it; kept, so that an uninstall deletes no WeightCache.
    kept = crd.definition()
    kept["metadata"]["annotations"] = {"helm.sh/resource-policy": "keep"}
    return {
        ROOT / "deploy/crd.yaml": yaml_text(crd.definition()),
        chart.SOURCE / "templates/crd.yaml": yaml_text(kept),
    }


def manifest_files() -> dict[Path, bytes]:
    # cert-manager's variant holds no key, and certificate.sh can stand in for cert-manager.
    command = [programs.find("helm"), "template", "weightcache", str(chart.SOURCE), "--no-hooks"]
    flags = [f"--namespace={NAMESPACE}", "--kube-version=1.30.0", "--set=webhook.certManager.enabled=true"]
    rendered = subprocess.run([*command, *flags], stdout=subprocess.PIPE, check=True).stdout
    objects = [each for each in yaml.safe_load_all(rendered) if each]
    # Helm's own order differs between its versions.
    objects.sort(key=lambda each: (each["kind"], each["metadata"]["name"]))
    operator: list[Object] = []
    certificates: list[Object] = []
    for each in objects:
        each["metadata"].get("labels", {}).pop("app.kubernetes.io/managed-by", None)
        if each["kind"] == "Deployment":
            take_image_from_environment(each["spec"]["template"]["spec"]["containers"][0])
        if each["kind"] != "CustomResourceDefinition":
            (certificates if each["apiVersion"].startswith("cert-manager.io/") else operator).append(each)
    metadata = {"name": NAMESPACE, "labels": {"pod-security.kubernetes.io/enforce": "privileged"}}
    folder = ROOT / "deploy/manifests"
    return {
        folder / "namespace.yaml": yaml_text({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata}),
        folder / "operator.yaml": yaml_text(*operator),
        folder / "cert-manager.yaml": yaml_text(*certificates),
    }


def take_image_from_environment(container: Object) -> None:
    """Kustomize's `images` can change a whole value, but not part of an argument."""
    arguments = container["args"]
    arguments[arguments.index(f"--image={container['image']}")] = "--image=$(OPERATOR_IMAGE)"
    container.setdefault("env", []).append({"name": "OPERATOR_IMAGE", "value": container["image"]})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true")
    check = parser.parse_args().check
    try:
        files = (
            protocol_files()
            | crd_files()
            | manifest_files()
            | {ROOT / "docs/api.md": f"<!-- {NOTICE} -->\n{reference.page()}".encode()}
        )
    except (CannotRunError, subprocess.CalledProcessError) as error:
        sys.exit(f"cannot render the chart: {error}")
    stale = [path for path, content in files.items() if not path.exists() or path.read_bytes() != content]
    if check and stale:
        sys.exit(f"run `make generate` to update {', '.join(str(path.relative_to(ROOT)) for path in stale)}")
    for path in stale:
        path.write_bytes(files[path])


if __name__ == "__main__":
    main()
