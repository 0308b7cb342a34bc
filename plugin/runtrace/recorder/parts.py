"""Decides what of a run is sent, and when: all of it at its end, or in parts.

Invariants:
- A span stays in its run until it has been handed over, and is handed over as ended only once.
- A span that is open when its run ends goes with the ending, which is then a part, so that what
  is said of the span later can refer to it.
- `send` may be interrupted anywhere. The next call takes up where it stopped.
"""

import os
from typing import Protocol

from msgspec import Struct

from runtrace.contract.model import Part
from runtrace.recorder import totals
from runtrace.recorder.described import PART_BYTES
from runtrace.recorder.encode import Encoder, Selection
from runtrace.recorder.host_safety import describe, reraise_if_hosts
from runtrace.recorder.known_policy import KnownPolicy
from runtrace.recorder.spans import PART_SPANS, Run, Span

_MAX_SPANS = 2 * PART_SPANS
_MAX_BYTES = PART_BYTES * 3 // 2
_MAX_OPEN_SPANS = 10_000


class Encoded(Struct, gc=False):
    """A RunTrace message, and what the queue needs to know of it."""

    run_id: str
    message: bytes
    for_disk: bytes
    """The message itself, or a copy without what only the sidecar may judge."""
    spans: int
    """Those that have ended, the run's own included."""
    is_run: bool = True
    """A whole run or an ending, rather than any other part."""
    follows_parts: bool = False
    """An ending without which the sidecar would show the run as open."""
    problem: str = ""
    """Why there is no message."""
    problem_reason: str = "invalid"
    is_taken: bool = False
    """It is queued or counted as lost, so putting it again does nothing."""
    is_queued: bool = False


class Destination(Protocol):
    @property
    def instance(self) -> str: ...
    @property
    def known_policy(self) -> KnownPolicy: ...
    def put(self, encoded: Encoded) -> None: ...


class Handover(Struct):
    encoded: Encoded
    selection: Selection


def send(run: Run, to: Destination, *, shows_progress: bool = False) -> None:
    """Hand over what has ended. Call it with the lock.

    With `shows_progress`, an open run that has changed sends a part even if nothing has ended.
    """
    if run._is_sending:  # A finalizer or a signal handler has interrupted that call.
        return
    try:
        run._is_sending = True
        if run._handover:
            _hand_over(run, run._handover, to)
        selection = _select(run)
        has_news = shows_progress and run._has_changed and not run._ended_at
        if selection.is_ending or selection.spans or has_news:
            _send(run, selection, to)
    finally:
        run._is_sending = False


def has_sent_ending(run: Run) -> bool:
    return run._has_sent_ending


def has_more_parts(run: Run) -> bool:
    """It is open and going in parts, or work that came after it has yet to be sent."""
    return bool(run._spans) if run._has_sent_ending else run._last_part > 0


def abandon(run: Run) -> None:
    """End it, or the work that came after it, since the host never will."""
    late_spans = list(run._spans.values()) if run._has_sent_ending else []
    for each in (*reversed(late_spans), run):
        each.end("cancelled", "abandoned")


def discard(run: Run) -> None:
    run._spans.clear()
    run._piled_bytes = 0


def leave_to_parent_process(run: Run) -> None:
    """The parent sends what was open at a fork. To the child it has gone, so its work is late."""
    for each in (run, *run._spans.values()):
        each._ended_at, each._notes = each._ended_at or each._started_at, None
    run._spans.clear()
    run._has_sent_ending, run._handover, run._is_sending = True, None, False


def _select(run: Run) -> Selection:
    run_ended_at = 0 if run._has_sent_ending else run._ended_at
    spans, open_spans = [], []
    for span in list(run._spans.values()):
        if span._ended_at:
            spans.append(span)
        elif run_ended_at:
            span._cut_at, run._has_cut_spans = run_ended_at, True
            spans.append(span)
        else:
            open_spans.append(span)
    if not run_ended_at:
        run._pile_limit, run._piled_bytes = PART_SPANS + 2 * len(open_spans), 0
        open_spans = [] if run._has_sent_ending else open_spans[:_MAX_OPEN_SPANS]
    return Selection(spans, open_spans, run_ended_at != 0)


def _send(run: Run, selection: Selection, to: Destination) -> None:
    spans, most = selection.spans, _MAX_SPANS
    if len(spans) <= most:
        run._has_changed = False
        encoded = _encode(run, selection, to)
        if len(encoded.message) <= _MAX_BYTES or len(spans) <= 1:
            run._handover = Handover(encoded, selection)
            return _hand_over(run, run._handover, to)
        most = max(1, len(spans) * PART_BYTES // len(encoded.message))
    for start in range(0, len(spans), most):
        _send(run, Selection(spans[start : start + most], (), is_ending=False), to)
    if selection.is_ending or selection.open_spans:
        _send(run, Selection((), selection.open_spans, selection.is_ending), to)
    return None


def _encode(run: Run, selection: Selection, to: Destination) -> Encoded:
    is_ending, known = selection.is_ending, to.known_policy
    if not is_ending or run._last_part or run._has_cut_spans:
        selection.part = _next_part(run, to.instance)
    encoded = Encoded(run._id, b"", b"", len(selection.spans) + is_ending, is_ending)
    encoded.follows_parts = is_ending and run._has_queued_parts
    try:
        encoder = Encoder(known.policy)
        encoded.message = encoded.for_disk = encoder.encode(run, selection)
        if encoder.has_left_out and not known.is_certain():
            encoded.message = Encoder(None).encode(run, selection)
    except Exception as error:
        reraise_if_hosts(error)
        encoded.problem = describe(error)
    return encoded


def _next_part(run: Run, instance: str) -> Part:
    # Summed up here, so that a long run keeps no more than its totals.
    run._sent_usage = [usage := totals.total_usage(run._sent_usage)]
    run._sent_costs = costs = totals.total_costs(run._sent_costs)
    if run._has_sent_ending:  # Forked children send late parts too.
        return Part(int.from_bytes(os.urandom(8)) >> 1 | 1 << 62, instance, late=True)
    return Part(run._last_part + 1, instance, earlier_usage=usage, earlier_costs=list(costs))


def _hand_over(run: Run, handover: Handover, to: Destination) -> None:
    selection = handover.selection
    to.put(handover.encoded)
    waiting, part = run._spans, selection.part
    for span in selection.spans:
        if span._notes:
            if not (part or span._keeps_id) and span._notes.attributes:
                child = span._notes.attributes.get("childRunId")
                span._sent_for_child = child if type(child) is str else ""
            span._notes = None
        if (own_id := span._id) in waiting:
            del waiting[own_id]
            if span._cost:
                run._sent_costs += [span._cost]
            if span._usage and (span._kind == "model" or _adds_to_run(span)):
                run._sent_usage.append(span._usage)
    if part and not part.late:
        run._last_part = part.number
        run._has_queued_parts |= handover.encoded.is_queued
    if selection.spans or selection.is_ending:
        run.is_placed = True
    if selection.is_ending and not run._has_sent_ending:
        if run._usage or run._cost:
            _count_roll_up(run)
        run._has_sent_ending, run._notes = True, None
    run._handover = None


def _adds_to_run(span: Span) -> bool:
    return span._is_addendum and span._kind == span._run._kind


def _count_roll_up(run: Run) -> None:
    """What it says beyond its spans has been counted too."""
    if usage := totals.usage_beyond(run._usage, totals.total_usage(run._sent_usage)):
        run._sent_usage.append(usage)
    if cost := totals.cost_beyond(run._cost, run._sent_costs):
        run._sent_costs.append(cost)
