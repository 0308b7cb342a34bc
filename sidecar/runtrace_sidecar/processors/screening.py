"""Applies the content policy to typed spans."""

from msgspec.structs import replace

from runtrace.contract.policy import Policy
from runtrace_sidecar.spans import Segment, Span


def screen(segment: Segment, policy: Policy) -> Segment:
    run = segment.run
    own = policy.screen(run.span, policy.run_gate)
    return Segment(
        run if own is run.span else replace(run, span=own),
        _screen_spans(segment.spans, policy),
        segment.ends_run,
        segment.open_spans and _screen_spans(segment.open_spans, policy),
        segment.part,
    )


def _screen_spans(spans: list[Span], policy: Policy) -> list[Span]:
    return [
        policy.screen(span, policy.span_gate(span.kind))
        if span.attributes or span.annotations or span.content
        else span
        for span in spans
    ]
