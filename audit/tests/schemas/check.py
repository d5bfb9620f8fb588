"""Checks the events on stdin against a schema: `ecs`, or a version of OCSF."""

import csv
import ipaddress
import json
import sys
from collections.abc import Callable, Iterator
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import Any

from jsonschema import Draft202012Validator
from ocsf_json_schema import OcsfJsonSchemaEmbedded, get_ocsf_schema

Json = dict[str, Any]


def main(schema: str) -> None:
    valid = 0
    for line in sys.stdin:
        event = json.loads(line, object_pairs_hook=without_duplicates)
        errors = list(ecs_errors(event) if schema == "ecs" else ocsf_errors(event, schema))
        if errors:
            sys.exit(f"{errors} in {line}")
        valid += 1
    print(valid, "valid")


def without_duplicates(members: list[tuple[str, Any]]) -> Json:
    if len(dict(members)) < len(members):
        sys.exit(f"a key occurs twice in {members}")
    return dict(members)


def ocsf_errors(event: Json, version: str) -> Iterator[str]:
    metadata = event["metadata"]
    if metadata["version"] != version:
        yield "metadata.version"
    if event["type_uid"] != event["class_uid"] * 100 + event["activity_id"]:
        yield "type_uid"
    validator = ocsf_class(version, event["class_uid"], tuple(metadata.get("profiles", [])))
    for error in validator.iter_errors(event):
        yield f"{error.json_path}: {error.message}"


@cache
def ocsf_class(version: str, uid: int, profiles: tuple[str, ...]) -> Any:
    schema = ocsf(version)
    name = schema.lookup_class_name_from_uid(class_uid=uid)
    return Draft202012Validator(schema.get_class_schema(class_name=name, profiles=list(profiles)))


@cache
def ocsf(version: str) -> Any:
    return OcsfJsonSchemaEmbedded(get_ocsf_schema(version=version))


def ecs_errors(members: Json, prefix: str = "") -> Iterator[str]:
    for key, value in members.items():
        name = prefix + key
        field = ecs_fields().get(name)
        if name == "outgate":
            continue
        if field is None and isinstance(value, dict):
            yield from ecs_errors(value, name + ".")
        elif field is None:
            yield f"{name} is not in ecs.csv"
        elif isinstance(value, list) != (field["array"] == "yes"):
            yield f"{name}: array: {field['array']}"
        else:
            for item in value if isinstance(value, list) else [value]:
                if not ECS_TYPES[field["type"]](item):
                    yield f"{name} is not of type {field['type']}"
                elif field["values"] and item not in field["values"].split():
                    yield f"{name} may not be {item}"
                elif name == "labels":
                    yield from (f"the label {label} has a dot" for label in item if "." in label)
                elif field["type"] == "object":
                    yield from ecs_errors(item, name + ".")


@cache
def ecs_fields() -> dict[str, dict[str, str]]:
    lines = Path(__file__).with_name("ecs.csv").read_text().splitlines()
    rows = csv.DictReader(line for line in lines if not line.startswith("#"))
    return {row["name"]: row for row in rows}


ECS_TYPES: dict[str, Callable[[Any], object]] = {
    "date": lambda value: datetime.strptime(value, "%Y-%m-%dT%H:%M:%S.%f%z"),
    "ip": lambda value: isinstance(value, str) and ipaddress.ip_address(value),
    "keyword": lambda value: isinstance(value, str),
    "long": lambda value: type(value) is int and -(2**63) <= value < 2**63,
    "match_only_text": lambda value: isinstance(value, str),
    "object": lambda value: isinstance(value, dict),
    "wildcard": lambda value: isinstance(value, str),
}

if __name__ == "__main__":
    main(sys.argv[1])
