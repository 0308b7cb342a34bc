"""Places a run and its spans in their trace."""

from runtrace.contract import ids
from runtrace.contract.ids import TraceParent
from runtrace.contract.model import Link, RunTrace, SpanRecord


def run_parent(run: RunTrace[int], continued: TraceParent | None) -> bytes:
    if run.parent_run_id:
        if run.parent_span_id:
            return ids.span_id(run.parent_run_id, run.parent_span_id)
        return ids.slot_span_id(run.run_id)
    return continued.span_id if continued and continued.flags & ids.SAMPLED else b""


def span_ids(
    run_id: str, spans: list[SpanRecord[int]]
) -> tuple[list[bytes], dict[str | None, bytes]]:
    """Each span's final id, in order and by the id that the record gave it."""
    given = [span.id for span in spans]
    final = ids.inner_span_ids(run_id, given)
    slots: dict[str, int] = {}
    for index, span in enumerate(spans):
        if span.attributes and (child := span.attributes.get("childRunId")) and type(child) is str:
            rival = slots.get(child)
            if rival is None or spans[rival].ended_at <= span.ended_at:
                slots[child] = index
    for child, index in slots.items():
        final[index] = ids.slot_span_id(child)
    by_given: dict[str | None, bytes] = dict(zip(given, final))  # noqa: B905
    if len(by_given) < len(given):
        _separate_twins(run_id, final)
    by_given.pop(run_id, None)
    return final, by_given


def _separate_twins(run_id: str, final: list[bytes]) -> None:
    """Backends merge spans that share an id, so all but the last get one of their own."""
    last = {span_id: index for index, span_id in enumerate(final)}
    for index, span_id in enumerate(final):
        if last[span_id] != index:
            final[index] = ids.span_id(run_id, f"{span_id.hex()}#{index}")


def link_target(link: Link) -> TraceParent | None:
    continued = ids.parse_traceparent(link.traceparent)
    if not link.run_id:
        return continued
    trace_id = ids.trace_id(link.root_run_id or link.run_id, continued)
    return TraceParent(trace_id, ids.run_span_id(link.run_id), ids.SAMPLED)
