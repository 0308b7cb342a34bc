"""A trace as rows in drawing order, shared by the page and the terminal."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from msgspec import Struct
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, KeyValue
from opentelemetry.proto.trace.v1 import trace_pb2 as otlp

from runtrace.contract import ids, metadata
from runtrace.contract.framing import cut_within
from runtrace_sidecar.journal.reader import MAX_TREE_BYTES, StoredRun, StoredTree
from runtrace_sidecar.translate import mapping


class Row(Struct, rename="camel", omit_defaults=True, gc=False):
    """A span or, if `missing` is "parent" or "child", a run that has not arrived.

    Times are Unix milliseconds.
    """

    span_id: str
    run_id: str
    name: str
    started_at: float
    ended_at: float
    parent_span_id: str = ""
    depth: int = -1
    is_run: bool = False
    missing: str | None = None
    attributes: dict[str, Any] = {}
    dropped_attributes: int = 0
    events: list[dict[str, Any]] = []
    links: list[dict[str, Any]] = []


def describe_run(run: StoredRun) -> dict[str, Any]:
    return {
        "runId": run.run_id,
        "traceId": run.trace_id,
        "service": run.service,
        "kind": run.kind,
        "name": run.name,
        "status": run.status,
        "code": run.code or None,
        "sessionId": run.session_id or None,
        "startedAt": run.started_at / 1e6,
        "endedAt": run.ended_at / 1e6,
        "delivery": run.delivery,
        "deliveryReason": run.delivery_reason or None,
    }


def describe_tree(tree: StoredTree) -> dict[str, Any]:
    rows: list[Row] = []
    truncated = tree.truncated
    for run, payload in tree.members:
        spans = payload.spans
        if len(spans) > MAX_TREE_BYTES:
            spans, truncated = spans[: cut_within(spans, 0, MAX_TREE_BYTES)], True
        own = [_row(run.run_id, span) for span in otlp.ScopeSpans.FromString(spans).spans[:]]
        own[0].is_run = True
        rows += own
    return {
        "run": describe_run(tree.run),
        "runs": [describe_run(run) for run, _ in tree.members],
        "spans": _in_drawing_order(rows),
        "truncated": truncated,
    }


def _row(run_id: str, span: otlp.Span) -> Row:
    row = Row(
        span.span_id.hex(),
        run_id,
        span.name,
        span.start_time_unix_nano / 1e6,
        span.end_time_unix_nano / 1e6,
        span.parent_span_id.hex(),
        attributes=_attributes(span.attributes[:]),
        dropped_attributes=span.dropped_attributes_count,
    )
    for event in span.events[:]:
        time, attributes = event.time_unix_nano / 1e6, _attributes(event.attributes)
        row.events.append({"name": event.name, "time": time, "attributes": attributes})
    for link in span.links[:]:
        relation = _attributes(link.attributes).get(mapping.LINK_RELATION)
        target = {"traceId": link.trace_id.hex(), "spanId": link.span_id.hex()}
        row.links.append(target | {"relation": relation})
    return row


def _attributes(pairs: Iterable[KeyValue]) -> dict[str, Any]:
    return {pair.key: (value := pair.value).string_value or _value(value) for pair in pairs}


def _value(value: AnyValue) -> Any:
    kind = value.WhichOneof("value") or "string_value"
    if kind == "array_value":
        return [_value(item) for item in value.array_value.values]
    return getattr(value, kind)


def _in_drawing_order(rows: list[Row]) -> list[Row]:
    by_id = {row.span_id: row for row in rows}
    arrived = {row.run_id for row in rows}
    children = defaultdict[str, list[Row]](list)
    for row in sorted(rows, key=lambda row: row.started_at):
        above = row.parent_span_id
        if above not in by_id:
            # No step names this child, or its parent has not arrived, or it is a root.
            parent_run = row.attributes.get(mapping.RUN_PARENT_ID) if row.is_run else row.run_id
            above = ids.run_span_id(parent_run).hex() if parent_run else ""
            if parent_run and above not in by_id:
                by_id[above] = _missing("parent", parent_run, row)
                children[""].append(by_id[above])
        children[above].append(row)
        if (child := row.attributes.get(metadata.RUN_CHILD_ID)) and child not in arrived:
            children[row.span_id].append(_missing("child", child, row))

    ordered: list[Row] = []
    # The later starting points are only reached by spans whose parents form a cycle.
    for top in (*children[""], *rows):
        stack = [(top, 0)]
        while stack:
            row, row_depth = stack.pop()
            if row.depth < 0:
                row.depth = row_depth
                ordered.append(row)
                if below := row.missing != "child" and children.get(row.span_id):
                    stack += [(each, row_depth + 1) for each in reversed(below)]
    return ordered


def _missing(which: str, run_id: str, near: Row) -> Row:
    span_id, name = ids.run_span_id(run_id).hex(), f"{which} run has not arrived"
    return Row(span_id, run_id, name, near.started_at, near.started_at, missing=which)
