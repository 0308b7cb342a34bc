"""A trace as rows in drawing order, shared by the page and the terminal."""

import sys
import time
from collections import defaultdict
from typing import Any

from msgspec.structs import replace

from runtrace.contract import ids, metadata
from runtrace_sidecar.journal.reader import StoredRun, StoredTree
from runtrace_sidecar.otlp import mapping
from runtrace_sidecar.otlp.encoder import encode
from runtrace_sidecar.processors import spending
from runtrace_sidecar.query.facts import describe_cost, describe_tokens
from runtrace_sidecar.query.rows import Row, as_typed_span, read_rows
from runtrace_sidecar.spans import Segment, TypedSpan


def describe_run(run: StoredRun) -> dict[str, Any]:
    current_span = run.span_started_at and {
        "name": run.span_name,
        "startedAt": run.span_started_at / 1e6,
    }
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
        "endedAt": run.ended_at and run.ended_at / 1e6,
        "ageMs": _age(run),
        "currentSpan": current_span,
        "delivery": run.delivery,
        "deliveryReason": run.delivery_reason or None,
    }


def _age(run: StoredRun) -> int | None:
    """How long it has been running, or has waited to be resumed."""
    if run.ended_at and not run.is_waiting:
        return None
    return max(time.time_ns() - (run.ended_at or run.started_at), 0) // 1_000_000


def describe_tree(tree: StoredTree) -> dict[str, Any]:
    rows = [row for each in tree.entries for row in read_rows(each.run_id, each.payload.spans)]
    totals = _totals(rows)
    ended = {row.span_id for row in rows}
    for part in tree.open_parts:
        rows += [row for row in _open_rows(part) if row.span_id not in ended]
    return {
        "run": describe_run(tree.run),
        "runs": [describe_run(run) for run in tree.runs],
        "spans": _in_drawing_order(rows),
        "totals": totals,
        "truncated": tree.truncated,
    }


def _open_rows(latest: Segment) -> list[Row]:
    now = time.time_ns()

    def until_now(span: TypedSpan) -> TypedSpan:
        return replace(span, ended_at=max(now, span.started_at))

    run = replace(latest.run, span=until_now(latest.run.span))
    so_far = Segment(run, list(map(until_now, latest.open_spans or ())), ends_run=True)
    return read_rows(run.run_id, encode(so_far, sys.maxsize))


def _totals(rows: list[Row]) -> dict[str, Any]:
    total = spending.Spending()
    endings: dict[str, TypedSpan] = {}
    inner = defaultdict[str, list[TypedSpan]](list)
    for row in rows:
        if row.is_run:
            endings[row.run_id] = as_typed_span(row)
        else:
            inner[row.run_id].append(as_typed_span(row))
    for spans in inner.values():
        total.add_spans(spans)
    for run_id, own in endings.items():
        # A roll-up knows nothing of what was said after it.
        known = [
            span for span in inner[run_id] if not span.addendum or span.ended_at <= own.ended_at
        ]
        total.add(*spending.remainder(own, known))
    tokens = total.tokens
    return {
        "inputTokens": tokens.input,
        "outputTokens": tokens.output,
        "cost": total.costs,
        "summary": [
            *describe_tokens(tokens.input or None, tokens.output or None),
            *(describe_cost(amount, currency) for currency, amount in total.costs.items()),
        ],
    }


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
