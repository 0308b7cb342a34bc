"""Writes js/src/contract.ts from `runtrace.contract`, so that both plugins go by one table."""

import json
import re
from datetime import datetime
from pathlib import Path
from typing import get_args

from msgspec import inspect

from runtrace.contract import content, limits, masking, metadata, model, spool

TARGET = Path(__file__).parents[1] / "js" / "src" / "contract.ts"
HEADER = """\
// Generated from plugin/runtrace/contract by `make js-contract`. Do not edit.

export type Table<Value> = Readonly<Record<string, Value>>;
"""
PLAIN_FIELDS = {
    inspect.StrType: "string",
    inspect.IntType: "number",
    inspect.FloatType: "number",
    inspect.BoolType: "boolean",
    inspect.DateTimeType: "time",
    inspect.LiteralType: "status",
    inspect.AnyType: "any",
}

Records = dict[str, dict[str, object]]


def describe(field: inspect.Type, records: Records) -> object:
    """What a field of the JSON form holds. Adds the records that it refers to."""
    match field:
        case inspect.UnionType(types=(given, inspect.NoneType())):
            return describe(given, records)
        case inspect.StructType():
            return {"one": add_record(field, records)}
        case inspect.ListType(item_type=inspect.StructType() as item):
            return {"many": add_record(item, records)}
        case inspect.DictType(value_type=inspect.AnyType()):
            return "attributes"
        case inspect.DictType():
            return "tags"
    return PLAIN_FIELDS[type(field)]


def add_record(record: inspect.StructType, records: Records) -> str:
    name = record.cls.__name__
    records[name] = {each.encode_name: describe(each.type, records) for each in record.fields}
    return name


def forms(known: metadata.Metadata) -> dict[str, str]:
    return {key: each.form for key, each in known.items()}


def regex(name: str, pattern: re.Pattern[str], *, whole: bool) -> str:
    """Spells out the syntax that Node 20 lacks. With `whole` it tests a text, or else searches."""

    def in_either_case(group: re.Match[str]) -> str:
        letters = re.sub("[a-z]", lambda letter: f"[{letter[0]}{letter[0].upper()}]", group[1])
        return f"(?:{letters})"

    source = pattern.pattern
    if pattern.flags & re.VERBOSE:
        source = re.sub(r"\\( )|\s|#.*", r"\1", source)
    source = re.sub(r"\(\?i:((?:[^()]|\([^()]*\))*)\)", in_either_case, source)
    source = source.replace("(?P<", "(?<").replace("}+", "}")
    # V8 keeps a stack entry for each step of `x{8,}`, and none for `x*`.
    source = re.sub(r"(\[[^\]]*\]|\\w)\{(\d+),\}", r"\1{\2}\1*", source)
    flags = ("" if whole else "g") + ("i" if pattern.flags & re.IGNORECASE else "")
    return f"export const {name} = /{f'^(?:{source})$' if whole else source}/{flags};"


def constant(name: str, value: object, annotation: str = "") -> str:
    declared = f"{name}: {annotation}" if annotation else name
    return f"export const {declared} = {json.dumps(value, indent=2)};"


def union(name: str, members: list[str]) -> str:
    return f"export type {name} = {' | '.join(members)};"


def generate() -> str:
    records: Records = {}
    run = inspect.type_info(model.RunTrace[datetime])
    assert isinstance(run, inspect.StructType)
    add_record(run, records)
    leaves = dict.fromkeys([*PLAIN_FIELDS.values(), "attributes", "tags"])
    spans = {kind: forms(metadata.ANY_SPAN | known) for kind, known in metadata.SPANS.items()}
    annotations = {name: forms(known) for name, known in metadata.ANNOTATIONS.items()}
    numbers = {
        limits: ("MAX_RUN_BYTES", "MAX_NAME_CHARS", "MAX_ITEMS", "BATCH_RUNS", "BATCH_BYTES"),
        spool: ("LEASE_SECONDS", "STALE_SECONDS", "MAX_AGE_SECONDS"),
    }
    file_names = ("JSON_SUFFIX", "PROTOBUF_SUFFIX", "CLAIM_FILE")
    lines = [
        HEADER,
        union("Form", [*map(json.dumps, get_args(metadata.Form))]),
        union("RecordName", [*map(json.dumps, records)]),
        union("Field", [*map(json.dumps, leaves), "{ one: RecordName }", "{ many: RecordName }"]),
        *(constant(name, getattr(at, name)) for at, names in numbers.items() for name in names),
        *(constant(name, getattr(spool, name)) for name in file_names),
        regex("CODE", content.CODE, whole=True),
        regex("KEYS", masking.KEYS, whole=False),
        regex("SECRET_NAME", masking.SECRET_NAME, whole=True),
        constant("MASK", masking.MASK),
        constant("STATUSES", get_args(model.Status)),
        constant("CONTENT_KINDS", [*content.CONTENT_KINDS]),
        constant("FREE_TEXT", content.FREE_TEXT, "Table<string>"),
        constant(
            "FREE_TEXT_BY_ANNOTATION", content.FREE_TEXT_BY_ANNOTATION, "Table<Table<string>>"
        ),
        constant("RUN_METADATA", forms(metadata.RUN), "Table<Form>"),
        constant("ANY_SPAN_METADATA", forms(metadata.ANY_SPAN), "Table<Form>"),
        constant("SPAN_METADATA", spans, "Table<Table<Form>>"),
        constant("ANNOTATION_METADATA", annotations, "Table<Table<Form>>"),
        constant("RECORDS", records, "Record<RecordName, Table<Field>>"),
    ]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    TARGET.write_text(generate())
