"""The plain manifests and the other generated files, through the real kubectl."""

import json
import shutil

import pytest
import yaml

from tests.support.chart import MANIFESTS, by_name, of_kind, run
from tools import generate, reference
from tools.sandbox import programs

pytestmark = [pytest.mark.xdist_group("chart"), pytest.mark.usefixtures("chart_tools")]


def test_the_plain_manifests_are_current_and_hold_no_secret():
    for path, content in generate.manifest_files().items():
        assert path.read_bytes() == content, "run `make generate`"
        assert not of_kind(by_name(content), "Secret", "CustomResourceDefinition")


@pytest.mark.parametrize("overlay", [False, True])
def test_kustomize_changes_the_image_everywhere(tmp_path, overlay):
    base = shutil.copytree(MANIFESTS, tmp_path / "base")
    folder = tmp_path if overlay else base
    settings = (
        {"resources": ["base"]} if overlay else yaml.safe_load((base / "kustomization.yaml").read_text())
    )
    settings["images"] = [{"name": "weightcache-operator", "newName": "example.test/op", "newTag": "7"}]
    (folder / "kustomization.yaml").write_text(json.dumps(settings))
    text = run(programs.find("kubectl"), "kustomize", folder)
    assert "weightcache-operator" not in text
    first, second = of_kind(by_name(text), "Deployment")
    for deployment in (first, second):
        (found,) = deployment["spec"]["template"]["spec"]["containers"]
        assert found["image"] == "example.test/op:7"
        assert "--image=$(OPERATOR_IMAGE)" in found["args"]
        assert {"name": "OPERATOR_IMAGE", "value": "example.test/op:7"} in found["env"]


# The reference page


@pytest.mark.parametrize(
    ("field", "cells"),
    [
        ({}, "any |  | "),
        ({"x-kubernetes-int-or-string": True}, "integer or string |  | "),
        ({"type": "integer", "minimum": 0, "default": 0}, "integer, at least 0 | 0 | "),
        ({"type": "integer", "maximum": 8}, "integer, at most 8 |  | "),
        ({"type": "integer", "minimum": 0, "maximum": 8}, "integer, 0 to 8 |  | "),
        ({"type": "boolean", "default": False, "description": "a|b"}, r"boolean | false | a\|b"),
    ],
)
def test_the_reference_page_takes_any_field(field, cells):
    table = reference.table(["Field"], reference.field_rows({"properties": {"x": field}}, ""))
    assert table.splitlines()[2:] == [f"| `x` | {cells} |"]
