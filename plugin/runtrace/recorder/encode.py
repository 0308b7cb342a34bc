"""Encodes a recorded run as a RunTrace message."""

from runtrace.contract.limits import MAX_RUN_BYTES
from runtrace.contract.model import Usage
from runtrace.recorder.spans import Cut, Run, Span
from runtrace.recorder.values import STATUSES
from runtrace.v1 import runtrace_pb2 as pb


def encode_run(run: Run) -> bytes:
    spans = run._take_spans()
    try:
        encoded = _encode(run, spans)
    except Exception:
        # Checking every value up front would cost more than recording it.
        for each in (run, *spans):
            each._mend()
        encoded = _encode(run, spans)
    if len(encoded) > MAX_RUN_BYTES:
        encoded = _without_content(encoded)
    for span in spans:
        if span._cut:
            span._detail = None
    return encoded


def _without_content(encoded: bytes) -> bytes:
    """Better the run without its spans' content than no run. What is left counts as dropped."""
    message = pb.RunTrace.FromString(encoded)
    for span in message.spans:
        for item in span.detail.content:
            item.Clear()
    return message.SerializeToString()


def _encode(run: Run, spans: list[Span]) -> bytes:
    # Setters, and only for fields that are set: a third cheaper than a constructor's keywords.
    message = pb.RunTrace()
    message.run_id = run._id
    message.root_run_id = run.root_id
    message.kind = run._kind
    message.name = run._name
    message.started_at = run._started_at
    message.ended_at = run._ended_at
    message.status = STATUSES[run._status]
    if run._code:
        message.code = run._code
    if run._parent:
        message.parent_run_id = run._parent.run_id
        message.parent_span_id = run._parent.span_id
    if run._continued:
        message.traceparent = run._continued
    if run._usage:
        _set_usage(message.usage, run._usage)
    if run._detail:
        message.detail.CopyFrom(run._detail)
    message.session_id = run.labels.session
    message.user_id = run.labels.user
    for key, value in run.labels.tags.items():
        message.detail.tags[key] = value

    add = message.spans.add
    for span in spans:
        out = add()
        out.id = span._id
        out.kind = span._kind
        out.started_at = span._started_at
        if span._ended_at:
            out.ended_at = span._ended_at
            out.status = STATUSES[span._status]
            if span._code:
                out.code = span._code
        else:
            span._cut = Cut(run._ended_at, span._usage)
            out.ended_at = run._ended_at
            out.status = pb.STATUS_PAUSED if run._status == "paused" else pb.STATUS_CANCELLED
            out.code = "outlived_run" if run._status == "completed" else ""
        if span._parent_id:
            out.parent_id = span._parent_id
        if span._name:
            out.name = span._name
        if span._model:
            out.model = span._model
        if span._provider:
            out.provider = span._provider
        if span._first_chunk:
            out.time_to_first_chunk = span._first_chunk
        if span._call_id:
            out.tool_call_id = span._call_id
        if span._usage:
            _set_usage(out.usage, span._usage)
        if span._detail:
            out.detail.CopyFrom(span._detail)
    return message.SerializeToString()


def _set_usage(usage: pb.Usage, counts: Usage) -> None:
    if counts.input_tokens is not None:
        usage.input_tokens = counts.input_tokens
    if counts.output_tokens is not None:
        usage.output_tokens = counts.output_tokens
    if counts.cache_read_tokens is not None:
        usage.cache_read_tokens = counts.cache_read_tokens
    if counts.cache_write_tokens is not None:
        usage.cache_write_tokens = counts.cache_write_tokens
    if counts.reasoning_tokens is not None:
        usage.reasoning_tokens = counts.reasoning_tokens
