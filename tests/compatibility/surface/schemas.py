"""The CRD's fields and the chart's values."""

import json

import yaml

from tests.compatibility.stored import ROOT
from weightcache_operator.api import crd

CHART = ROOT / "charts/weightcache"
_LIMITS = [f"{end}{what}" for end in ("min", "max") for what in ("imum", "Length", "Items", "Properties")]
_FORMS = ("pattern", "format", "uniqueItems", "x-kubernetes-list-map-keys")


def describe_crd(definition=None):
    spec = (definition or crd.definition())["spec"]
    names = spec["names"]
    for name in (names["kind"], names["plural"], names["singular"], *names["shortNames"]):
        yield f"{spec['scope']} {name}.{spec['group']}"
    for version in (each for each in spec["versions"] if each["served"]):
        name = version["name"]
        yield from (f"{name} has the subresource {each}" for each in version["subresources"])
        yield from (f"{name} has the column {each['name']}" for each in version["additionalPrinterColumns"])
        yield from _describe(name, version["schema"]["openAPIV3Schema"], {})


def describe_chart(schema=None):
    schema = schema or json.loads((CHART / "values.schema.json").read_bytes())
    lines = set(_describe("values", schema, schema["definitions"]))
    # Helm fills in a required value that has a default.
    defaults = set(_paths("values", yaml.safe_load((CHART / "values.yaml").read_bytes())))
    return {line for line in lines if line.replace(" requires field ", ".") not in defaults} | defaults


def _paths(path, value):
    yield path
    if isinstance(value, dict):
        for key, each in value.items():
            yield from _paths(f"{path}.{key}", each)


def _describe(path, schema, definitions):
    yield path
    if "$ref" in schema:
        yield from _describe(path, definitions[schema["$ref"].rpartition("/")[2]], definitions)
    kinds = ["integer", "string"] if schema.get("x-kubernetes-int-or-string") else schema.get("type", [])
    for kind in [kinds] if isinstance(kinds, str) else kinds:
        yield f"{path} may be of type {kind}"
    if schema.get("x-kubernetes-preserve-unknown-fields"):
        yield f"{path} keeps unknown fields"
    if "default" in schema:
        yield f"{path} defaults to {json.dumps(schema['default'])}"
    if "enum" in schema:
        yield f"{path} requires a listed value"
        yield from (f"{path} accepts {json.dumps(each)}" for each in schema["enum"])
    yield from (f"{path} requires {key} {schema[key]}" for key in (*_LIMITS, *_FORMS) if key in schema)
    yield from (f"{path} requires field {name}" for name in schema.get("required", ()))
    for name, field in schema.get("properties", {}).items():
        yield from _describe(f"{path}.{name}", field, definitions)
    for key, mark in (("items", "[]"), ("additionalProperties", ".*")):
        if isinstance(schema.get(key), dict):
            yield from _describe(path + mark, schema[key], definitions)
