"""Turns a RunTrace into typed spans: gives them their ids, and mends or refuses odd values."""

from itertools import islice

from msgspec.structs import astuple, replace

from runtrace.contract import ids
from runtrace.contract.limits import MAX_FIELD_CHARS, MAX_ITEMS, MAX_NAME_CHARS, MAX_RUN_SPANS
from runtrace.contract.model import Cost, Link, Model, Part, RunTrace, SpanRecord, Usage
from runtrace.contract.refusals import TOO_MANY_SPANS, BadRecord
from runtrace_sidecar.processors import placement
from runtrace_sidecar.spans import RunHeader, Segment, SpanLink, TypedSpan

END_OF_TIME = 2**63
SLOT_NAME = "child run"
_TOO_MANY_TOKENS = 2**63
_RANDOM_TRACE_ID = 0x02
_NO_MODEL = Model()
_ONLY_IN_A_PART = "must be completed, failed, cancelled or paused"


def normalise(record: RunTrace[int]) -> Segment:
    """Raises BadRecord."""
    if len(record.run_id) > MAX_NAME_CHARS:
        raise BadRecord("runId", f"at most {MAX_NAME_CHARS:,} characters", "too_large")
    if len(record.spans or ()) > MAX_RUN_SPANS:
        raise BadRecord("spans", TOO_MANY_SPANS, "too_large")
    if record.status == "running" and not record.part:
        raise BadRecord("status", _ONLY_IN_A_PART)
    run = _run(record)
    spans = _spans(record, record.spans, run.span.span_id) if record.spans else []
    if not record.part:
        return Segment(run, spans, ends_run=True)
    return _part(run, spans, record.part, record.ends_run)


def _part(run: RunHeader, spans: list[TypedSpan], part: Part, ends_run: bool) -> Segment:
    part = replace(
        part,
        earlier_usage=part.earlier_usage and _sound_usage(part.earlier_usage),
        earlier_costs=[cost for cost in part.earlier_costs if _sound_cost(cost)],
    )
    return Segment(
        run,
        [] if part.notice else [span for span in spans if span.status != "running"],
        ends_run=ends_run,
        open_spans=[span for span in spans if span.status == "running"],
        part=part,
    )


def _run(record: RunTrace[int]) -> RunHeader:
    run_id, links = record.run_id, record.links
    continued = ids.parse_traceparent(record.traceparent) if record.traceparent else None
    trace_id = ids.trace_id(record.root_run_id or record.parent_run_id or run_id, continued)
    flags = ids.SAMPLED
    if continued and continued.trace_id == trace_id:
        flags |= continued.flags & _RANDOM_TRACE_ID
    elif continued and not record.parent_run_id:
        links = [Link("unsampled_parent", record.traceparent), *(links or ())]
    targets = _link_targets(links) if links else None

    tags, withheld = None, record.withheld
    if record.tags:
        given = {
            key[:MAX_FIELD_CHARS]: str(value)[:MAX_FIELD_CHARS]
            for key, value in record.tags.items()
            if value is not None
        }
        tags = dict(islice(given.items(), MAX_ITEMS))
        withheld += len(given) - len(tags)
    attributes = record.attributes
    if record.model_registry_name:
        attributes = (attributes or {}) | {"modelRegistryName": record.model_registry_name}
    ended_at = record.ended_at
    if not 0 < record.started_at <= ended_at < END_OF_TIME:
        ended_at = _mended_end(record, "")

    # Positional, here and for spans: keywords cost a third more.
    span = TypedSpan(
        ids.run_span_id(run_id),
        placement.run_parent(record, continued),
        record.started_at,
        ended_at,
        record.status,
        record.code,
        record.kind or "agent",
        record.name,
        None,
        record.usage and _sound_usage(record.usage),
        record.cost and _sound_cost(record.cost),
        attributes,
        record.annotations,
        record.content,
        withheld,
    )
    return RunHeader(
        run_id,
        trace_id,
        flags,
        span,
        record.parent_run_id,
        record.root_run_id,
        record.session_id,
        record.user_id,
        record.model.model if record.model else None,
        tags,
        targets or None,
        len(links) - len(targets or ()) if links else 0,
        record.service_version[:MAX_FIELD_CHARS] if record.service_version else None,
        record.environment[:MAX_FIELD_CHARS] if record.environment else None,
    )


def _link_targets(links: list[Link]) -> list[SpanLink]:
    return [target for link in links[:MAX_ITEMS] if (target := placement.link_target(link))]


def _spans(
    run: RunTrace[int], records: list[SpanRecord[int]], run_span_id: bytes
) -> list[TypedSpan]:
    placed = placement.span_ids(run, records)
    final_id_of = placed.by_given_id.get
    default_model = run.model or _NO_MODEL
    spans: list[TypedSpan] = []
    for record, span_id in zip(records, placed.in_order):  # noqa: B905
        ended_at, name, provider = record.ended_at, record.name, None
        if not 0 < record.started_at <= ended_at < END_OF_TIME:
            ended_at = _mended_end(record, f"spans[{len(spans)}].")
        if record.status == "running" and not run.part:
            raise BadRecord(f"spans[{len(spans)}].status", _ONLY_IN_A_PART)
        if record.kind == "model":
            model = record.model
            if not (model and (model.model or model.provider)):
                model = default_model
            name, provider = model.model, model.provider
        parent_id = final_id_of(record.parent_id, span_id)
        spans.append(
            TypedSpan(
                span_id,
                run_span_id if parent_id is span_id else parent_id,
                record.started_at,
                ended_at,
                record.status,
                record.code,
                record.kind,
                name,
                provider,
                record.usage and _sound_usage(record.usage),
                record.cost and _sound_cost(record.cost),
                record.attributes,
                record.annotations,
                record.content,
                record.withheld,
                record.addendum,
            )
        )
    for child, index in placed.unfilled_slots.items():
        spans.append(_slot(spans[index], child))
    return spans


def _slot(above: TypedSpan, child_run_id: str) -> TypedSpan:
    """The span that a child run hangs from, when the one that names it must keep its own id."""
    return TypedSpan(
        ids.slot_span_id(child_run_id),
        above.span_id,
        above.started_at,
        above.ended_at,
        status="running" if above.status == "running" else "completed",
        code=None,
        kind=None,
        name=SLOT_NAME,
    )


def _mended_end(timed: RunTrace[int] | SpanRecord[int], path: str) -> int:
    times = {"startedAt": timed.started_at}
    if timed.status != "running":
        times["endedAt"] = timed.ended_at
    for name, time in times.items():
        if not 0 < time < END_OF_TIME:
            raise BadRecord(path + name, "must be a time between the years 1970 and 2262")
    return timed.started_at


def _sound_usage(usage: Usage) -> Usage:
    # All at once: the result is out of range if any count is.
    bits = (usage.input_tokens or 0) | (usage.output_tokens or 0) | (usage.total_tokens or 0)
    bits |= (usage.cache_read_tokens or 0) | (usage.cache_write_tokens or 0)
    if 0 <= bits | (usage.reasoning_tokens or 0) < _TOO_MANY_TOKENS:
        return usage
    return Usage(*(n if n is None or 0 <= n < _TOO_MANY_TOKENS else None for n in astuple(usage)))


def _sound_cost(cost: Cost) -> Cost | None:
    return cost if cost.amount is not None and 0 <= cost.amount < 1e300 else None
