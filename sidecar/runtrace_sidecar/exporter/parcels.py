"""Sends one parcel of deliveries, in as many requests as its size needs."""

import os
import time
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple, Protocol

from runtrace.contract.framing import cut_within
from runtrace.contract.limits import MIB
from runtrace.contract.model import RunTrace
from runtrace_sidecar.exporter.outcomes import Cause, Refusal
from runtrace_sidecar.journal.chunks import Payload
from runtrace_sidecar.journal.deliveries import DeliveryRow
from runtrace_sidecar.otlp import fragments
from runtrace_sidecar.otlp.encoder import encode
from runtrace_sidecar.otlp.resource import SCOPE, Origin, Resources
from runtrace_sidecar.processors.normalise import normalise
from runtrace_sidecar.spans import Segment


class Transport(Protocol):
    """Many threads may send at once."""

    def send(self, request: bytes) -> Refusal | None: ...
    def close(self) -> None: ...


@dataclass(eq=False)
class Parcel:
    """Deliveries that go out together. With none, it is the known-good probe."""

    rows: list[DeliveryRow]
    sent: int = 0
    """How many bytes of its one delivery the backend has taken."""
    in_pieces: bool = False
    """It is too large, so that it is cut between spans until the pieces pass."""
    passes_at_refusal: int | None = None
    """How many requests had passed when it, or its whole, was last refused without blame."""
    was_blamed: bool = False
    """It is a half of what the backend refused while it took other requests."""
    passes_at_sending: int = 0
    sent_at: float = 0

    @property
    def is_one_entry(self) -> bool:
        return len(self.rows) == 1 and self.rows[0].entries == 1


class Outcome(NamedTuple):
    refusal: Refusal | None
    sent: int = 0
    refused_bytes: int = 0
    """The size of the last request that was refused, even if smaller ones then passed."""


def send(transport: Transport, parcel: Parcel, payloads: list[Payload], limit: int) -> Outcome:
    """It empties `payloads`, so that only the request is held while the backend takes its time."""
    if len(payloads) == 1 and (parcel.in_pieces or parcel.sent or len(payloads[0].spans) > limit):
        return _send_in_pieces(transport, payloads.pop(), parcel.sent, limit)
    request = fragments.request(
        (resource, scope, b"".join([each.spans for each in alike]))
        for (resource, scope), alike in groupby(payloads, lambda each: (each.resource, each.scope))
    )
    payloads.clear()
    refusal = transport.send(request)
    return Outcome(refusal, 0, len(request) if refusal else 0)


def _send_in_pieces(transport: Transport, payload: Payload, start: int, limit: int) -> Outcome:
    spans, partial, refused_bytes = payload.spans, None, 0
    while start < len(spans):
        end = cut_within(spans, start, limit)
        refusal = transport.send(fragments.request([payload.cut(start, end - start)]))
        if not refusal or refusal.cause is Cause.PARTIAL:
            start, partial = end, partial or refusal
            continue
        refused_bytes = end - start
        if refusal.cause is not Cause.TOO_LARGE or cut_within(spans, start, 0) == end:
            return Outcome(refusal, start, refused_bytes)
        limit = refused_bytes // 2
    return Outcome(partial, start, refused_bytes)


class KnownGood(NamedTuple):
    payload: Payload
    trace_id: str


def known_good_span(name: str, service: str) -> KnownGood:
    """A real span, since a Collector takes an empty request without asking its own backend."""
    now = time.time_ns()
    segment = normalise(RunTrace(os.urandom(16).hex(), name, now, now, "completed", "check"))
    # As a span of its own kind and not a run, so that nothing downstream counts it as one.
    spans = encode(Segment(segment.run, [segment.run.span], ends_run=False), MIB)
    return KnownGood(
        Payload(Resources().encoded[Origin(service)], SCOPE, spans), segment.run.trace_id.hex()
    )
