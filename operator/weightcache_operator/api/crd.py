"""Makes the CustomResourceDefinition from the API types."""

from typing import Any

from weightcache_operator.api.names import GROUP, KIND, PLURAL, VERSION, Object
from weightcache_operator.api.records import Record
from weightcache_operator.api.spec import Spec
from weightcache_operator.api.status import Status

_COLUMNS = [
    ("Model", "string", ".status.resolved.model"),
    ("Ready", "string", ".status.ready"),
    ("Engines", "string", ".status.engines"),
    ("Status", "string", ".status.reason"),
    ("Size", "string", ".status.size"),
    ("Age", "date", ".metadata.creationTimestamp"),
]


def definition() -> Object:
    schema = {
        "type": "object",
        "description": "Keeps a model's weights resident for the engine pods that name it.",
        "required": ["spec"],
        "properties": {"metadata": {"type": "object"}, "spec": schema_of(Spec), "status": schema_of(Status)},
        "x-kubernetes-validations": [
            {
                "rule": "self.metadata.name.size() <= 63",
                "message": "the name must be at most 63 characters, to fit in a label",
            }
        ],
    }
    version = {
        "name": VERSION,
        "served": True,
        "storage": True,
        "subresources": {
            "status": {},
            "scale": {
                "specReplicasPath": ".spec.replicas",
                "statusReplicasPath": ".status.replicas",
                "labelSelectorPath": ".status.selector",
            },
        },
        "additionalPrinterColumns": [
            {"name": name, "type": kind, "jsonPath": path} for name, kind, path in _COLUMNS
        ],
        "schema": {"openAPIV3Schema": schema},
    }
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{PLURAL}.{GROUP}"},
        "spec": {
            "group": GROUP,
            "scope": "Namespaced",
            "names": {"kind": KIND, "plural": PLURAL, "singular": KIND.lower(), "shortNames": ["wc"]},
            "versions": [version],
        },
    }


def schema_of(record: type[Record]) -> Object:
    schema = record.model_json_schema()
    return _structural(schema, schema.pop("$defs", {}))


def _structural(schema: Object, definitions: Object) -> Object:
    """Kubernetes takes a subset of JSON Schema, with no references, null types or const."""
    result: dict[str, Any] = {}
    for key, value in schema.items():
        match key:
            case "$ref":
                result |= _structural(definitions[value.rpartition("/")[2]], definitions)
            case "anyOf" if {"type": "integer"} in value and {"type": "string"} in value:
                result["x-kubernetes-int-or-string"] = True
            case "anyOf":
                (present,) = (option for option in value if option != {"type": "null"})
                result |= _structural(present, definitions)
            case "properties":
                result[key] = {name: _structural(field, definitions) for name, field in value.items()}
            case "additionalProperties" if value is True:
                result["x-kubernetes-preserve-unknown-fields"] = True
            case "items" | "additionalProperties":
                result[key] = _structural(value, definitions)
            case "const":
                result["enum"] = [value]
            case "description":
                result[key] = " ".join(value.split())
            case _ if (
                key != "title"
                and value not in (None, [], "")
                and not (key == "default" and isinstance(value, dict))
            ):
                result[key] = value
    if "default" in schema and any("default" in field for field in result.get("properties", {}).values()):
        result |= {"default": {}} if schema["default"] else {}  # the API server fills in each field's own
    return result
