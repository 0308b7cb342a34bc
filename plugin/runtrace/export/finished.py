"""Encodes a run that the host built itself, through the plugin's gate and the sidecar's policy."""

import json
from collections.abc import Collection, Mapping

import msgspec

from runtrace.contract import from_json, from_protobuf
from runtrace.contract.masking import Redact, masked
from runtrace.contract.model import Content, RunTrace, SpanRecord
from runtrace.contract.refusals import BadRecord
from runtrace.recorder.host_safety import reraise_if_hosts
from runtrace.recorder.known_policy import KnownPolicy
from runtrace.recorder.parts import Encoded
from runtrace.recorder.sink import Deployment
from runtrace.recorder.values import admitted, bounded, text
from runtrace.v1 import runtrace_pb2 as pb


def encode_finished(
    trace: object,
    content: Collection[str],
    known: KnownPolicy,
    redact: Redact | None = None,
    deployment: Deployment | None = None,
) -> Encoded:
    """Raises BadRecord."""
    run = _decode(trace)
    if deployment:
        run.service_version = run.service_version or deployment.version or None
        run.environment = run.environment or deployment.environment or None
    spans = run.spans or ()
    _admit(run, content, redact)
    for span in spans:
        _admit(span, content, redact)
    if run.tags:
        run.tags = {key: text(value) for key, value in run.tags.items() if value is not None}
    message = for_disk = _encode(known.policy.screen_run(run))
    if not known.is_certain():
        whole = _encode(run)
        if whole != for_disk and known.may_hold(len(whole) - len(for_disk)):
            message = whole
    is_run = run.ends_run
    return Encoded(run.run_id, message, for_disk, len(spans) + is_run, is_run)


def _encode(run: RunTrace[int]) -> bytes:
    return pb.RunTrace(run_id=run.run_id, json=msgspec.json.encode(run)).SerializeToString()


def _admit(
    item: RunTrace[int] | SpanRecord[int], content: Collection[str], redact: Redact | None
) -> None:
    """In place, since the run has just been decoded."""
    if item.attributes:
        item.attributes = admitted(item.attributes, content, redact)
    for note in item.annotations or ():
        note.attributes = admitted(note.attributes or {}, content, redact, note.name)
    if item.content:
        allowed = [each for each in item.content if each.kind in content]
        item.content = [
            Content(each.kind, masked(bounded(each.value), redact)) for each in allowed
        ] or None


def _decode(trace: object) -> RunTrace[int]:
    if isinstance(trace, pb.RunTrace):
        return from_protobuf.decode_run(trace.SerializeToString())
    if not isinstance(trace, Mapping):
        raise BadRecord("", "must be a RunTrace message, or a mapping in its JSON form")
    # By way of JSON text, so that it is read exactly as the sidecar would read it.
    try:
        encoded = _as_json(trace)
    except Exception as error:
        reraise_if_hosts(error)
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
