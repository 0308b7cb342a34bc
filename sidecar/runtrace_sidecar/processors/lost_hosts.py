"""Ends what a silent host left open, and takes the rest if the host comes back.

No span id is exported with two contents. So the true ending of a span that was ended here
becomes an addendum under it, which adds its tokens and cost but is no new call or run.
"""

from msgspec import Struct
from msgspec.structs import replace

from runtrace.contract import ids
from runtrace.contract.model import Cost, Usage
from runtrace_sidecar.processors import spending
from runtrace_sidecar.processors.spending import Spent
from runtrace_sidecar.spans import HOST_LOST, Segment, TypedSpan


class Exported(Struct, frozen=True, omit_defaults=True):
    """What a span had when it was ended here."""

    usage: Usage | None = None
    cost: Cost | None = None
    annotations: int = 0


LostSpans = dict[str, Exported]
"""By span id, in hex. The run's own span is among them."""


def end_as_lost(latest: Segment, at: int, earlier: LostSpans) -> tuple[Segment, LostSpans]:
    """End the run of this part at about `at`, as far as an earlier loss has not ended it."""

    def ended(span: TypedSpan) -> TypedSpan:
        return replace(span, status="failed", code=HOST_LOST, ended_at=max(at, span.started_at))

    # Without an ending there is no telling how much of a roll-up its parts have counted.
    own = replace(ended(latest.run.span), usage=None, cost=None)
    spans = [ended(span) for span in latest.open_spans or () if span.span_id.hex() not in earlier]
    lost = {
        span.span_id.hex(): Exported(span.usage, span.cost, len(span.annotations or ()))
        for span in (own, *spans)
    }
    # Its own number, which no part of the host's can have.
    part = latest.part and replace(latest.part, number=-latest.part.number)
    segment = Segment(replace(latest.run, span=own), spans, ends_run=not earlier, part=part)
    return segment, lost | earlier


def as_continuation(segment: Segment, lost: LostSpans) -> Segment:
    run = segment.run
    spans = [
        _addendum(run.run_id, span, exported)
        if (exported := lost.get(span.span_id.hex()))
        else span
        for span in segment.spans
    ]
    if segment.ends_run:
        usage, cost = spending.remainder(run.span, segment.spans, segment.part)
        own = replace(run.span, usage=usage, cost=cost)
        spans.append(_addendum(run.run_id, own, lost[own.span_id.hex()]))
    return replace(segment, spans=spans, ends_run=False)


def _addendum(run_id: str, span: TypedSpan, exported: Exported) -> TypedSpan:
    usage, cost = spending.beyond(
        Spent(span.usage, span.cost), Spent(exported.usage, exported.cost)
    )
    return replace(
        span,
        span_id=ids.span_id(run_id, f"{span.span_id.hex()}#continuation"),
        parent_id=span.span_id,
        usage=usage,
        cost=cost,
        annotations=(span.annotations or [])[exported.annotations :],
        addendum=True,
    )
