"""Applies the content policy to typed spans."""

from msgspec.structs import replace

from runtrace.contract.policy import Policy
from runtrace_sidecar.spans import Segment, TypedSpan


def screen(segment: Segment, policy: Policy) -> Segment:
    run = segment.run
    own = policy.screen(run.span, policy.run_gate)
    spans = segment.spans if _is_all_metadata(segment.spans, policy) else None
    if own is run.span and spans is not None and not segment.open_spans:
        return segment
    return replace(
        segment,
        run=replace(run, span=own),
        spans=spans or _screen_spans(segment.spans, policy),
        open_spans=segment.open_spans and _screen_spans(segment.open_spans, policy),
    )


def _is_all_metadata(spans: list[TypedSpan], policy: Policy) -> bool:
    """The usual case, in which nothing need be copied."""
    for span in spans:
        if span.annotations or span.content:
            return False
        if span.attributes and not policy.span_gate(span.kind).keeps_as_is(span.attributes):
            return False
    return True


def _screen_spans(spans: list[TypedSpan], policy: Policy) -> list[TypedSpan]:
    return [policy.screen(span, policy.span_gate(span.kind)) for span in spans]
