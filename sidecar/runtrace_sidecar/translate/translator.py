"""Translates a run into one OTLP span for itself and one for each of its spans."""

from itertools import islice

from msgspec import Struct
from opentelemetry.proto.trace.v1 import trace_pb2 as otlp

from runtrace.contract import ids
from runtrace.contract.limits import MAX_NAME_CHARS, MAX_RUN_SPANS, MIB
from runtrace.contract.model import Annotation, Cost, Link, Model, RunTrace, SpanRecord
from runtrace.contract.refusals import TOO_MANY_SPANS, BadRecord
from runtrace_sidecar.translate import fragments, mapping, templates, tree
from runtrace_sidecar.translate.fragments import SPAN_ATTRIBUTE
from runtrace_sidecar.translate.mapping import MAX_FIELD_CHARS
from runtrace_sidecar.translate.policy import Gate, Policy, admit
from runtrace_sidecar.translate.values import MAX_ITEMS, key_value

MAX_EVENTS = 1000
_MAX_EVENT_BYTES = MIB
_END_OF_TIME = 2**63
_RANDOM = 0x02
_LOCAL = ids.SAMPLED | otlp.SPAN_FLAGS_CONTEXT_HAS_IS_REMOTE_MASK
_REMOTE = otlp.SPAN_FLAGS_CONTEXT_IS_REMOTE_MASK
_NO_MODEL = Model()


class Translated(Struct, gc=False):
    run: RunTrace[int]
    trace_id: str
    spans: bytes
    """Encoded entries of `ScopeSpans.spans`, the run's own first."""


_run_id = fragments.text_attribute(SPAN_ATTRIBUTE, mapping.RUN_ID, MAX_NAME_CHARS)
_parent_id = fragments.text_attribute(SPAN_ATTRIBUTE, mapping.RUN_PARENT_ID, MAX_NAME_CHARS)
_root_id = fragments.text_attribute(SPAN_ATTRIBUTE, mapping.RUN_ROOT_ID, MAX_NAME_CHARS)
_session = fragments.text_attribute(SPAN_ATTRIBUTE, mapping.SESSION, MAX_FIELD_CHARS)
_user = fragments.text_attribute(SPAN_ATTRIBUTE, mapping.USER, MAX_FIELD_CHARS)
_amount = fragments.float_attribute(SPAN_ATTRIBUTE, mapping.COST_AMOUNT)
_currency = fragments.text_attribute(SPAN_ATTRIBUTE, mapping.COST_CURRENCY, MAX_FIELD_CHARS)


class Translator:
    """Also mends the run in place, so that the index and the metrics agree with the spans."""

    def __init__(self, policy: Policy, max_bytes: int) -> None:
        self._policy = policy
        self._max_bytes = max_bytes

    def translate(self, run: RunTrace[int]) -> Translated:
        if len(run.run_id) > MAX_NAME_CHARS:
            raise BadRecord("runId", f"at most {MAX_NAME_CHARS:,} characters", "too_large")
        try:
            return self._translate(run)
        except BadRecord as refusal:
            refusal.run_id = run.run_id
            raise

    def _translate(self, run: RunTrace[int]) -> Translated:
        run_id, spans = run.run_id, run.spans or []
        if len(spans) > MAX_RUN_SPANS:
            raise BadRecord("spans", TOO_MANY_SPANS, "too_large")
        if not 0 < run.started_at <= run.ended_at < _END_OF_TIME:
            _mend_times(run, "")
        run.kind = run.kind or "agent"

        continued = ids.parse_traceparent(run.traceparent) if run.traceparent else None
        trace_id = ids.trace_id(run.root_run_id or run.parent_run_id or run_id, continued)
        flags = _LOCAL
        if continued and continued.trace_id == trace_id:
            flags |= continued.flags & _RANDOM
        elif continued and not run.parent_run_id:
            run.links = [Link("unsampled_parent", run.traceparent), *(run.links or ())]
        # Langfuse filters by session and user only if every span carries them.
        shared = _session(run.session_id) if run.session_id else b""
        if run.user_id:
            shared += _user(run.user_id)

        own_id, parent_id = ids.run_span_id(run_id), tree.run_parent(run, continued)
        remote = _REMOTE if parent_id and not run.parent_run_id else 0
        body = self._run_body(run) + templates.flags[flags | remote]
        rows = [(own_id, parent_id, run.started_at, run.ended_at, body)]
        whole = fragments.spans(trace_id, rows, shared)
        if spans:
            shared += templates.flags[flags]
            room = self._max_bytes - len(shared) * len(spans)
            whole += fragments.spans(trace_id, self._span_rows(run, spans, own_id, room), shared)
        if len(whole) > self._max_bytes:
            raise self._too_large()
        return Translated(run, trace_id.hex(), whole)

    def _run_body(self, run: RunTrace[int]) -> bytes:
        body = templates.runs[run.kind, run.name, run.status, run.code] + _run_id(run.run_id)
        if run.parent_run_id:
            body += _parent_id(run.parent_run_id)
        if run.root_run_id:
            body += _root_id(run.root_run_id)
        if run.usage:
            body += templates.rolled_up_usage(run.usage)
        if run.links:
            body += _links(run.links)
        if run.model_registry_name:
            run.attributes = (run.attributes or {}) | {"modelRegistryName": run.model_registry_name}
        dropped = 0
        if run.tags:
            tags = {k[:MAX_FIELD_CHARS]: str(v) for k, v in run.tags.items() if v is not None}
            for key, value in islice(tags.items(), MAX_ITEMS):
                body += templates.tags[key, value[:MAX_FIELD_CHARS]]
            dropped = max(0, len(tags) - MAX_ITEMS)
        return body + self._detail(run, self._policy.run, dropped)

    def _span_rows(
        self, run: RunTrace[int], spans: list[SpanRecord[int]], run_span_id: bytes, room: int
    ) -> list[tuple[bytes, bytes, int, int, bytes]]:
        final_ids, by_given_id = tree.span_ids(run.run_id, spans)
        gates, unknown = self._policy.spans, self._policy.unknown_span
        default_model = run.model or _NO_MODEL
        rows: list[tuple[bytes, bytes, int, int, bytes]] = []
        for span, own_id in zip(spans, final_ids):  # noqa: B905
            if not 0 < span.started_at <= span.ended_at < _END_OF_TIME:
                _mend_times(span, f"spans[{len(rows)}].")
            kind = span.kind
            if kind == "model":
                model = span.model
                if not (model and (model.model or model.provider)):
                    model = span.model = default_model
                body = templates.calls[model.model, model.provider, span.status, span.code]
                if span.usage:
                    body += templates.call_usage(span.usage)
            else:
                body = templates.spans[kind, span.name, span.status, span.code]
                if span.usage:
                    body += templates.rolled_up_usage(span.usage)
            if span.annotations or span.content or span.cost:
                body += self._detail(span, gates.get(kind, unknown), 0)
            elif span.attributes:
                attributes, dropped = admit(gates.get(kind, unknown), span.attributes)
                body += (
                    attributes + templates.dropped_attributes[dropped] if dropped else attributes
                )
            parent_id = by_given_id.get(span.parent_id, own_id)
            if parent_id is own_id:
                parent_id = run_span_id
            # Checked as we go, since what every span repeats can multiply a small record.
            if (room := room - len(body)) < 0:
                raise self._too_large()
            rows.append((own_id, parent_id, span.started_at, span.ended_at, body))
        return rows

    def _too_large(self) -> BadRecord:
        message = f"over {self._max_bytes / MIB:g} MiB as OTLP, the most that the journal takes"
        return BadRecord("spans", message, "too_large")

    def _detail(self, source: RunTrace[int] | SpanRecord[int], gate: Gate, dropped: int) -> bytes:
        encoded = b""
        if source.attributes:
            encoded, withheld = admit(gate, source.attributes)
            dropped += withheld
        if source.cost:
            encoded += _cost(source, source.cost)
        if source.content:
            content, withheld = self._policy.content(source.content)
            encoded += content
            dropped += withheld
        if source.annotations:
            encoded += self._events(source.annotations, source.started_at)
        return encoded + templates.dropped_attributes[dropped] if dropped else encoded

    def _events(self, annotations: list[Annotation[int]], fallback_time: int) -> bytes:
        events: list[bytes] = []
        room = _MAX_EVENT_BYTES
        for note in annotations[:MAX_EVENTS]:
            gate = self._policy.annotations.get(note.name, self._policy.unknown_annotation)
            attributes, dropped = admit(gate, note.attributes or {})
            time = note.timestamp if 0 < note.timestamp < _END_OF_TIME else fallback_time
            name = note.name[:MAX_NAME_CHARS] or "event"
            event = fragments.event(time, name, attributes + templates.dropped_from_event[dropped])
            if (room := room - len(event)) < 0:
                break
            events.append(event)
        if left_out := len(annotations) - len(events):
            events.append(templates.dropped_events[left_out])
        return b"".join(events)


def _mend_times(timed: RunTrace[int] | SpanRecord[int], path: str) -> None:
    for name, time in (("startedAt", timed.started_at), ("endedAt", timed.ended_at)):
        if not 0 < time < _END_OF_TIME:
            raise BadRecord(path + name, "must be a time between the years 1970 and 2262")
    timed.ended_at = timed.started_at


def _cost(source: RunTrace[int] | SpanRecord[int], cost: Cost) -> bytes:
    if cost.amount is None or not 0 <= cost.amount < 1e300:
        source.cost = None
        return b""
    return _amount(cost.amount) + (_currency(cost.currency) if cost.currency else b"")


def _links(links: list[Link]) -> bytes:
    span = otlp.Span()
    for link in links[:MAX_ITEMS]:
        if target := tree.link_target(link):
            added = span.links.add(
                trace_id=target.trace_id, span_id=target.span_id, flags=target.flags
            )
            if link.relation:
                relation = link.relation[:MAX_FIELD_CHARS]
                added.attributes.append(key_value(mapping.LINK_RELATION, relation))
    span.dropped_links_count = len(links) - len(span.links)
    return span.SerializeToString()
