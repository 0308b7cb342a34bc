"""A run in its JSON form as a client of the .proto would send it, field by field."""

import json

from msgspec.structs import asdict

from runtrace.contract.from_json import decode_run
from runtrace.v1 import runtrace_pb2 as pb

_MAX_DEPTH = 24


def as_protobuf(run):
    run = decode_run(json.dumps(run).encode())
    if run.model_registry_name:
        run.attributes = (run.attributes or {}) | {"modelRegistryName": run.model_registry_name}
    spans = [pb.Span(**_fields(span, pb.Span)) for span in run.spans or ()]
    return pb.RunTrace(**_fields(run, pb.RunTrace) | {"spans": spans}).SerializeToString()


def _fields(item, message):
    given = {key: value for key, value in asdict(item).items() if value}
    detail = {
        "attributes": _values(item.attributes),
        "annotations": [
            asdict(n) | {"attributes": _values(n.attributes)} for n in item.annotations or ()
        ],
        "content": [
            {"kind": each.kind, "value": _value(each.value)} for each in item.content or ()
        ],
        "cost": item.cost and asdict(item.cost),
        "links": [asdict(link) for link in given.get("links", ())],
        "tags": given.get("tags"),
    }
    fields = given | (asdict(given.pop("model")) if item.model else {})
    fields |= {
        "status": f"STATUS_{item.status.upper()}",
        "usage": item.usage and asdict(item.usage),
        "detail": detail if any(detail.values()) else None,
    }
    return {key: fields[key] for key in fields.keys() & message.DESCRIPTOR.fields_by_name}


def _values(attributes, depth=0):
    return {key: _value(value, depth) for key, value in (attributes or {}).items()}


def _value(value, depth=0):
    if value is None or depth > _MAX_DEPTH:
        return pb.Value()
    if isinstance(value, dict):
        return pb.Value(map={"values": _values(value, depth + 1)})
    if isinstance(value, list):
        return pb.Value(list={"values": [_value(each, depth + 1) for each in value]})
    return pb.Value(
        **{{str: "text", int: "integer", float: "number", bool: "flag"}[type(value)]: value}
    )
