"""What the backend's answers say about it, and so how fast we may send."""

import random
import time
from collections import Counter

from runtrace.contract.limits import MIB
from runtrace.contract.logs import ThrottledLog, logger
from runtrace_sidecar.exporter.outcomes import Cause, Refusal

MAX_REQUEST_BYTES = 5 * MIB // 4  # Far under the usual limit of 4 MiB; more only costs memory.
MAX_IN_FLIGHT = 16  # With requests of that size, 200,000 spans a second to a backend 300 ms away.
_MIN_REQUEST_BYTES = MIB // 8
_MIN_IN_FLIGHT = 2
_REFUSALS_OF_AN_OUTAGE = 3
_FIRST_PAUSE, _MAX_PAUSE, _MAX_ASKED_PAUSE = 0.1, 5.0, 300.0
# Size may be the trouble whatever is said: links are slow, and proxies reset or give 502.
_MAYBE_SIZE = (Cause.TOO_LARGE, Cause.TIMEOUT, Cause.UNREACHABLE, Cause.BUSY, Cause.ERROR)


class Health:
    """One thread changes it; any may read. Times are monotonic, but for `last_error_at`."""

    def __init__(self) -> None:
        self.errors = Counter({cause.label: 0 for cause in Cause})
        self.last_error: Refusal | None = None
        self.last_error_at = 0.0
        self.outage: Refusal | None = None
        """Why nothing passes, while that is so."""
        self.passes = 0
        self.paused_until = 0.0
        self.request_bytes = MAX_REQUEST_BYTES
        self.in_flight_limit = _MIN_IN_FLIGHT
        self._refusals_in_a_row = 0
        self._refused_at = 0.0
        self._log = ThrottledLog()

    def note_pass(self, sent_at: float) -> None:
        self.passes += 1
        self.request_bytes = min(self.request_bytes * 9 // 8, MAX_REQUEST_BYTES)
        if self.outage and sent_at < self._refused_at:
            return  # It was under way before the trouble.
        if self.outage:
            logger.info("the backend answers again")
        self.outage, self._refusals_in_a_row, self.paused_until = None, 0, 0
        self.in_flight_limit = min(self.in_flight_limit + 1, MAX_IN_FLIGHT)

    def note_error(self, refusal: Refusal, refused_bytes: int) -> None:
        self.errors[refusal.cause.label] += 1
        self.last_error, self.last_error_at = refusal, time.time()
        if (
            refusal.cause in _MAYBE_SIZE
            and not refusal.delay
            and refused_bytes > _MIN_REQUEST_BYTES
        ):
            self.request_bytes = max(
                min(refused_bytes // 2, self.request_bytes), _MIN_REQUEST_BYTES
            )

    def slow_down(self, refusal: Refusal, sent_at: float, now: float) -> None:
        """A refusal may be its run's fault. Several in a row, or a plea to wait, are an outage."""
        # Requests that were under way together can begin an outage, but not lengthen its pauses.
        if sent_at >= self._refused_at or self._refusals_in_a_row < _REFUSALS_OF_AN_OUTAGE:
            self._refusals_in_a_row += 1
            self._refused_at = now
        beyond = self._refusals_in_a_row - _REFUSALS_OF_AN_OUTAGE
        if beyond >= 0 or refusal.delay > 0:
            pause = min(_FIRST_PAUSE * 2 ** min(beyond, 10), _MAX_PAUSE) * random.uniform(0.5, 1)
            pause = max(pause, min(refusal.delay, _MAX_ASKED_PAUSE))
            self.outage, self.in_flight_limit = refusal, 1
            self.paused_until = max(self.paused_until, now + pause)
            self._log.warn(refusal.cause.label, f"{refusal}. Runs wait in the journal")
