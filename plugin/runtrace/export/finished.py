"""Encodes a run that the host built itself, through the plugin's content gate."""

import json
from collections.abc import Collection, Mapping

import msgspec
from msgspec.structs import asdict

from runtrace.contract import from_json, from_protobuf
from runtrace.contract.model import RunTrace, SpanRecord
from runtrace.contract.refusals import BadRecord
from runtrace.recorder.values import STATUSES, admitted, count, fill, text
from runtrace.v1 import runtrace_pb2 as pb


def encode_finished(trace: object, content: Collection[str]) -> tuple[str, bytes]:
    """The run's id and its encoding. Raises BadRecord."""
    run = _decode(trace)
    message = pb.RunTrace(
        run_id=run.run_id,
        parent_run_id=run.parent_run_id or "",
        parent_span_id=run.parent_span_id or "",
        root_run_id=run.root_run_id or "",
        traceparent=run.traceparent or "",
        session_id=run.session_id or "",
        user_id=run.user_id or "",
    )
    _copy_shared(message, run, content)
    if run.model_registry_name:
        message.detail.attributes["modelRegistryName"].text = run.model_registry_name
    for key, value in (run.tags or {}).items():
        if value is not None:
            message.detail.tags[key] = text(value)
    for link in run.links or ():
        message.detail.links.add(**asdict(link))
    for span in run.spans or ():
        _copy_shared(message.spans.add(id=span.id, parent_id=span.parent_id), span, content)
    return run.run_id, message.SerializeToString()


def _decode(trace: object) -> RunTrace[int]:
    if isinstance(trace, pb.RunTrace):
        return from_protobuf.decode_run(trace.SerializeToString())
    if not isinstance(trace, Mapping):
        raise BadRecord("", "must be a RunTrace message, or a mapping in its JSON form")
    # By way of JSON text, so that it is read exactly as the sidecar would read it.
    try:
        encoded = _as_json(trace)
    except Exception as error:
        message = f"cannot be written as JSON ({type(error).__name__})"
        raise BadRecord("", message, run_id=text(trace.get("runId"))) from None
    return from_json.decode_run(encoded)


def _as_json(trace: object) -> bytes:
    try:
        return msgspec.json.encode(trace, enc_hook=_plain)
    except UnicodeEncodeError:  # An unpaired surrogate, which only `json` will write.
        escaped = json.dumps(msgspec.to_builtins(trace, enc_hook=_plain)).encode()
        return from_json.replace_unpaired_surrogates(escaped)


def _plain(value: object) -> object:
    return dict(value) if isinstance(value, Mapping) else text(value)


def _copy_shared(
    out: pb.RunTrace | pb.Span, source: RunTrace[int] | SpanRecord[int], content: Collection[str]
) -> None:
    out.kind, out.name, out.code = source.kind or "", source.name or "", source.code or ""
    # A time out of range becomes 0, which the sidecar refuses by name.
    out.started_at, out.ended_at = count(source.started_at) or 0, count(source.ended_at) or 0
    out.status = STATUSES[source.status]
    if source.model:
        out.model, out.provider = source.model.model or "", source.model.provider or ""
    if source.usage:
        out.usage.MergeFrom(pb.Usage(**{k: count(n) for k, n in asdict(source.usage).items()}))
    if source.cost and source.cost.amount is not None:
        out.detail.cost.CopyFrom(pb.Cost(**asdict(source.cost)))
    for key, value in admitted(source.attributes or {}, content):
        fill(out.detail.attributes[key], value)
    for note in source.annotations or ():
        added = out.detail.annotations.add(name=note.name, timestamp=count(note.timestamp))
        for key, value in admitted(note.attributes or {}, content, note.name):
            fill(added.attributes[key], value)
    for item in source.content or ():
        if item.kind in content:
            fill(out.detail.content.add(kind=item.kind).value, item.value)
