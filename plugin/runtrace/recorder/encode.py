"""Encodes a run, or a part of one, as a RunTrace message. It changes nothing but what it mends."""

from collections.abc import Sequence
from time import time_ns

from msgspec import Struct

from runtrace.contract.limits import MAX_NAME_CHARS
from runtrace.contract.model import Cost, Part, Usage
from runtrace.contract.policy import Policy
from runtrace.recorder import totals
from runtrace.recorder.host_safety import reraise_if_hosts
from runtrace.recorder.notes import Notes
from runtrace.recorder.spans import Run, Span
from runtrace.recorder.values import STATUSES, bounded, count, fill, text
from runtrace.v1 import runtrace_pb2 as pb

_OPEN_NOTES_BYTES = 128 * 1024
"""What is open is sent again with each part, so a part has only this much of its notes."""


class Selection(Struct, gc=False):
    """What goes into one message."""

    spans: Sequence[Span]
    """They have ended, or their run has."""
    open_spans: Sequence[Span]
    is_ending: bool
    part: Part | None = None


class Encoder:
    """For one message. With no policy, it leaves nothing out."""

    def __init__(self, policy: Policy | None) -> None:
        self._policy = policy
        self._open_notes_room = _OPEN_NOTES_BYTES
        self.has_left_out = False
        """The policy has kept out something that was waiting for the sidecar's word."""

    def encode(self, run: Run, selection: Selection) -> bytes:
        try:
            return self._encode(run, selection)
        except Exception as error:
            reraise_if_hosts(error)
        # Checking every value up front would cost more than recording it.
        for each in (run, *selection.spans, *selection.open_spans):
            _mend(each)
        return self._encode(run, selection)

    def _encode(self, run: Run, selection: Selection) -> bytes:
        # Setters, and only for fields that are set: a third cheaper than a constructor's keywords.
        message = pb.RunTrace()
        _set_identity(message, run)
        if selection.is_ending or run._has_sent_ending:
            message.ended_at = run._ended_at
            message.status = STATUSES[run._status]
        else:
            message.ended_at = time_ns()
            message.status = pb.STATUS_RUNNING
        if selection.is_ending:
            if run._code:
                message.code = run._code
            if run._usage:
                _set_usage(message.usage, run._usage)
            if run._cost:
                _set_cost(message.detail.cost, run._cost)
        if run._facts:
            _set_facts(message.detail, run._facts)
        if run._notes:
            self._add_notes(message.detail, run, run._notes, is_open=not selection.is_ending)
        if selection.part:
            _set_part(message.part, selection.part)
        self._add_spans(message, run, selection.spans, is_open=False)
        if selection.open_spans:
            self._add_spans(message, run, selection.open_spans, is_open=True)
        return message.SerializeToString()

    def _add_spans(
        self, message: pb.RunTrace, run: Run, spans: Sequence[Span], *, is_open: bool
    ) -> None:
        add = message.spans.add
        for span in spans:
            out = add()
            out.id = span._id
            out.kind = span._kind
            out.started_at = span._started_at
            if is_open:
                out.ended_at = message.ended_at
                out.status = pb.STATUS_RUNNING
            elif span._cut_at:
                out.ended_at = span._cut_at
                out.status = STATUSES[run._status_of_cut_spans()]
                out.code = "outlived_run" if run._status == "completed" else ""
            else:
                out.ended_at = span._ended_at
                out.status = STATUSES[span._status]
                if span._code:
                    out.code = span._code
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
            if span._cost:
                _set_cost(out.detail.cost, span._cost)
            if span._facts:
                _set_facts(out.detail, span._facts)
            if span._notes:
                self._add_notes(out.detail, span, span._notes, is_open=is_open)
                if span._keeps_id:  # It matters only with `childRunId`, which is a note.
                    out.keeps_id = True
            if span._is_addendum:
                out.addendum = True

    def _add_notes(self, detail: pb.Detail, span: Span, notes: Notes, *, is_open: bool) -> None:
        if is_open:
            if notes.size > self._open_notes_room:
                return
            self._open_notes_room -= notes.size
        if self._policy and notes.screened_by is not self._policy:
            notes = notes.screened(self._policy, span._gate_kind())
            self.has_left_out |= notes.has_withheld()
        if notes.attributes:
            attributes = detail.attributes
            for key, value in notes.attributes.items():
                fill(attributes[key], value)
        for note in notes.annotations or ():
            out = detail.annotations.add()
            out.name, out.timestamp, out.withheld = note.name, note.timestamp, note.withheld
            for key, value in (note.attributes or {}).items():
                fill(out.attributes[key], value)
        for item in notes.content or ():
            fill(detail.content.add(kind=item.kind).value, item.value)
        if notes.withheld:
            detail.withheld = notes.withheld


def without_spans(ending: bytes) -> bytes:
    """The least that still ends a run whose earlier parts have gone."""
    message = pb.RunTrace.FromString(ending)
    del message.spans[:]
    detail = message.detail
    detail.withheld += len(detail.attributes) + len(detail.content)
    detail.attributes.clear()
    del detail.content[:], detail.annotations[:]
    return message.SerializeToString()


def _set_identity(message: pb.RunTrace, run: Run) -> None:
    message.run_id = run._id
    message.root_run_id = run.root_id
    message.kind = run._kind
    message.name = run._name
    message.started_at = run._started_at
    if run._parent:
        message.parent_run_id = run._parent.run_id
        message.parent_span_id = run._parent.span_id
    if run._continued:
        message.traceparent = run._continued
    if (deployment := run._sink.deployment).version or deployment.environment:
        message.service_version, message.environment = deployment.version, deployment.environment
    message.session_id = run.labels.session
    message.user_id = run.labels.user
    for key, value in run.labels.tags.items():
        message.detail.tags[key] = value
    for link in run._links:
        message.detail.links.add(
            relation=link.relation, traceparent=link.traceparent, run_id=link.run_id
        )


def _set_facts(detail: pb.Detail, facts: dict[str, object]) -> None:
    attributes = detail.attributes
    for key, value in facts.items():
        if type(value) is str and len(value) < MAX_NAME_CHARS and value.isascii():
            attributes[key].text = value
        elif type(value) is list and len(value) == 1:  # A finish reason.
            fill(attributes[key].list.values.add(), bounded(value[0]))
        elif value is not None:
            fill(attributes[key], bounded(value))


def _set_part(message: pb.Part, part: Part) -> None:
    message.number, message.instance, message.late = part.number, part.instance, part.late
    if part.earlier_usage:
        _set_usage(message.earlier_usage, part.earlier_usage)
    for cost in part.earlier_costs:
        _set_cost(message.earlier_costs.add(), cost)


def _set_cost(message: pb.Cost, cost: Cost) -> None:
    message.amount, message.currency = cost.amount or 0, cost.currency or ""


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


def _mend(span: Span) -> None:
    span._kind, span._name, span._call_id = text(span._kind), text(span._name), text(span._call_id)
    span._model, span._provider = text(span._model), text(span._provider)
    span._code = text(span._code)
    span._usage = span._usage and totals.mended(span._usage)
    span._started_at = count(span._started_at) or 0
    status = text(span._status)
    if status not in STATUSES:
        status, span._code = "failed", span._code or "unknown_status"
    span._status = status  # type: ignore[assignment]
