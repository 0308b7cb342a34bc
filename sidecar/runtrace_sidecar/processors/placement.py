"""Works out the ids that place a run and its spans in their trace."""

from msgspec import Struct

from runtrace.contract import ids
from runtrace.contract.ids import TraceParent
from runtrace.contract.model import Link, RunTrace, SpanRecord
from runtrace_sidecar.spans import SpanLink

CHILD_RUN = "childRunId"


class SpanIds(Struct, gc=False):
    in_order: list[bytes]
    by_given_id: dict[str | None, bytes]
    unfilled_slots: dict[str, int]
    """The child runs whose span keeps its own id, each with that span's position."""


def run_parent(run: RunTrace[int], continued: TraceParent | None) -> bytes:
    if run.parent_run_id:
        if run.parent_span_id:
            return ids.span_id(run.parent_run_id, run.parent_span_id)
        return ids.slot_span_id(run.run_id)
    return continued.span_id if continued and continued.flags & ids.SAMPLED else b""


def span_ids(run: RunTrace[int], spans: list[SpanRecord[int]]) -> SpanIds:
    given = [span.id for span in spans]
    final = ids.inner_span_ids(run.run_id, given)
    unfilled = {}
    names_a_child = [span for span in spans if span.attributes and CHILD_RUN in span.attributes]
    for child, index in _slots(spans).items() if names_a_child else ():
        if run.part or spans[index].keeps_id:
            unfilled[child] = index
        else:
            final[index] = ids.slot_span_id(child)
    by_given: dict[str | None, bytes] = dict(zip(given, final))  # noqa: B905
    if len(by_given) < len(given):
        _separate_twins(run.run_id, final)
    by_given.pop(run.run_id, None)
    if run.part:  # A parent may be in another part.
        for parent in {span.parent_id for span in spans} - by_given.keys():
            if parent:
                by_given[parent] = ids.span_id(run.run_id, parent)
    return SpanIds(final, by_given, unfilled)


def _slots(spans: list[SpanRecord[int]]) -> dict[str, int]:
    """For each child run, the position of the last span to end of those that name it."""
    slots: dict[str, int] = {}
    for index, span in enumerate(spans):
        if span.attributes and (child := span.attributes.get(CHILD_RUN)) and type(child) is str:
            rival = slots.get(child)
            if rival is None or spans[rival].ended_at <= span.ended_at:
                slots[child] = index
    return slots


def _separate_twins(run_id: str, final: list[bytes]) -> None:
    """Backends merge spans that share an id, so all but the last get one of their own."""
    last = {span_id: index for index, span_id in enumerate(final)}
    for index, span_id in enumerate(final):
        if last[span_id] != index:
            final[index] = ids.span_id(run_id, f"{span_id.hex()}#{index}")


def link_target(link: Link) -> SpanLink | None:
    target = ids.parse_traceparent(link.traceparent)
    if link.run_id:
        trace_id = ids.trace_id(link.root_run_id or link.run_id, target)
        return SpanLink(link.relation, trace_id, ids.run_span_id(link.run_id), ids.SAMPLED)
    return target and SpanLink(link.relation, target.trace_id, target.span_id, target.flags)
