"""Decodes the protobuf form of runs into the model."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from google.protobuf.message import DecodeError

from runtrace.contract import from_json, model
from runtrace.contract.framing import delimited_fields
from runtrace.contract.limits import MAX_ITEMS, MAX_REQUEST_RUNS, MIB
from runtrace.contract.model import Model, RunTrace, SpanRecord, Status, Usage
from runtrace.contract.refusals import TOO_MANY_RUNS, BadRecord, Malformed, TooLarge
from runtrace.v1 import runtrace_pb2 as pb

_MAX_REPORT_BYTES = 64 * 1024
_STATUSES: dict[int, Status] = {
    pb.STATUS_COMPLETED: "completed",
    pb.STATUS_FAILED: "failed",
    pb.STATUS_CANCELLED: "cancelled",
    pb.STATUS_PAUSED: "paused",
    pb.STATUS_RUNNING: "running",
}


def decode_envelope(body: bytes) -> pb.ExportEnvelope:
    if len(body) > MIB:
        _check_outline(body)
    try:
        envelope = pb.ExportEnvelope.FromString(body)
    except DecodeError:
        raise Malformed("the request is not a runtrace.v1.ExportRequest") from None
    if len(envelope.runs) > MAX_REQUEST_RUNS:
        raise TooLarge(TOO_MANY_RUNS)
    return envelope


def _check_outline(body: bytes) -> None:
    """Parsing to find out could take a hundred times the request's size."""
    report_bytes = 0
    with suppress(IndexError):  # Cut short, which the parser will say.
        for count, (number, start, end) in enumerate(delimited_fields(body, 0, len(body))):
            report_bytes += end - start if number == pb.ExportEnvelope.REPORT_FIELD_NUMBER else 0
            if count > MAX_REQUEST_RUNS + len(pb.ExportEnvelope.DESCRIPTOR.fields):
                raise TooLarge(TOO_MANY_RUNS)
    if report_bytes > _MAX_REPORT_BYTES:
        raise Malformed("the report is far larger than any plugin's")


def decode_run(encoded: bytes) -> RunTrace[int]:
    try:
        message = pb.RunTrace.FromString(encoded)
    except DecodeError:
        raise BadRecord("", "not a RunTrace: corrupt, nested too deeply or not UTF-8") from None
    if message.json:
        return from_json.decode_embedded(message.json)
    run_id, status = message.run_id, _STATUSES.get(message.status)
    if not (run_id and status):
        raise BadRecord("status" if run_id else "runId", "is required", run_id=run_id)
    # Positional, here and for spans: keywords cost a third more.
    run = RunTrace(
        run_id,
        message.name,
        message.started_at,
        message.ended_at,
        status,
        message.kind,
        message.code,
        _spans(message),
        message.parent_run_id,
        message.parent_span_id,
        message.root_run_id,
        message.traceparent,
        message.session_id,
        message.user_id,
        Model(message.model, message.provider),
        _usage(message.usage) if message.HasField("usage") else None,
    )
    if message.HasField("detail"):
        detail = message.detail
        _add_detail(run, detail)
        run.tags = dict(sorted(detail.tags.items()))
        run.links = [
            model.Link(link.relation, link.traceparent, link.run_id, link.root_run_id)
            for link in detail.links
        ]
    run.service_version, run.environment = message.service_version, message.environment
    if message.HasField("part"):
        run.part = _part(message.part, run_id)
    return run


def _part(part: pb.Part, run_id: str) -> model.Part:
    if not 0 < part.number < 2**63:
        raise BadRecord("part.number", "must be from 1 to 2^63 - 1", run_id=run_id)
    return model.Part(
        part.number,
        part.instance,
        part.late,
        part.notice,
        _usage(part.earlier_usage),
        [model.Cost(cost.amount, cost.currency) for cost in part.earlier_costs],
    )


def _spans(run: pb.RunTrace) -> list[SpanRecord[int]]:
    spans: list[SpanRecord[int]] = []
    is_part = run.HasField("part")
    for message in _each(run.spans):
        own_id, kind, status = message.id, message.kind, _STATUSES.get(message.status)
        if not (own_id and status):
            path = f"spans[{len(spans)}].{'status' if own_id else 'id'}"
            raise BadRecord(path, "is required", run_id=run.run_id)
        span = SpanRecord(
            own_id,
            message.started_at,
            message.ended_at,
            status,
            message.parent_id,
            kind,
            message.name,
            message.code,
        )
        if kind == "model":
            span.model = Model(message.model, message.provider)
            if seconds := message.time_to_first_chunk:
                span.attributes = {"stream": True, "timeToFirstChunk": seconds}
        elif call_id := message.tool_call_id:
            span.attributes = {"toolCallId": call_id}
        if message.HasField("usage"):
            span.usage = _usage(message.usage)
        if message.HasField("detail"):
            _add_detail(span, message.detail)
            span.keeps_id = message.keeps_id  # It matters only with `childRunId`, a detail.
        if is_part:
            span.addendum = message.addendum
        spans.append(span)
    return spans


def _each(repeated: Any) -> Any:
    """A slice is quicker than the field's own iterator, but holds an object for every item."""
    return repeated[:] if len(repeated) < 1000 else repeated


def _usage(message: pb.Usage) -> Usage:
    has = message.HasField
    return Usage(
        message.input_tokens if has("input_tokens") else None,
        message.output_tokens if has("output_tokens") else None,
        message.total_tokens if has("total_tokens") else None,
        message.cache_read_tokens if has("cache_read_tokens") else None,
        message.cache_write_tokens if has("cache_write_tokens") else None,
        message.reasoning_tokens if has("reasoning_tokens") else None,
    )


def _add_detail(target: RunTrace[int] | SpanRecord[int], detail: pb.Detail) -> None:
    for field, value in detail.ListFields():
        match field.name:
            case "attributes":
                target.attributes = _values(value) | (target.attributes or {})
            case "annotations":
                target.annotations = [
                    model.Annotation(
                        note.name, note.timestamp, _values(note.attributes) or None, note.withheld
                    )
                    for note in _each(value)
                ]
            case "content":
                target.content = [model.Content(item.kind, _value(item.value)) for item in value]
            case "cost":
                target.cost = model.Cost(value.amount, value.currency)
            case "withheld":
                target.withheld = value


def _values(values: Mapping[str, pb.Value]) -> dict[str, Any]:
    # Sorted, since a map's order differs between processes and a replay should not.
    return {key: (v := values[key]).text or v.integer or _value(v) for key in sorted(values)}


def _value(value: pb.Value) -> Any:
    match value.WhichOneof("value"):
        case None:
            return None
        case "list":
            return [_value(item) for item in value.list.values]
        case "map":
            return _values(value.map.values)
        case scalar:
            return getattr(value, scalar)


def decode_report(report: pb.Report) -> model.Report:
    compactions = report.compactions
    return model.Report(
        report.instance,
        report.uptime_seconds,
        report.closing,
        report.ephemeral,
        report.queued,
        report.open_runs,
        report.paused_runs,
        report.errors,
        [
            model.Loss(loss.outcome, loss.stage, loss.reason, loss.count, loss.spans)
            for loss in report.losses[:MAX_ITEMS]
        ],
        model.Compactions(compactions.count, compactions.saved_tokens, compactions.removed_messages)
        if report.HasField("compactions")
        else None,
        report.spool_failing,
    )
