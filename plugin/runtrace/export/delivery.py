"""Makes one call to the sidecar, and takes in what the answer says.

Invariants:
- `contact` is the outcome of the last call. After a refusal, none is made before `retry_at`.
- `is_swept` holds only while the sidecar answers with the id that it wrote into our folder.
- An answer that comes after the queue has closed settles nothing.
"""

import random
from collections.abc import Callable
from pathlib import Path
from time import monotonic
from typing import Literal

from runtrace.contract.refusals import Refused, TooLarge, Unauthorized, Unavailable
from runtrace.export.accounts import DeferredLog, Ledger
from runtrace.export.queue import Batch, ExportQueue
from runtrace.export.spool import Spool
from runtrace.export.sweeper import Sweeper
from runtrace.export.threads import Channel
from runtrace.recorder.host_safety import describe, locked
from runtrace.recorder.known_policy import KnownPolicy
from runtrace.v1 import runtrace_pb2 as pb

HEARTBEAT_SECONDS = 9.5
_FIRST_BACKOFF, _MAX_BACKOFF = 0.05, 1.0
_QUIET_BACKOFF = 0.2
"""A sidecar that is back before the backoff passes this is not worth a line in the log."""


class Delivery:
    def __init__(
        self,
        service: str,
        queue: ExportQueue,
        spool: Spool | None,
        ledger: Ledger,
        known_policy: KnownPolicy,
        log: DeferredLog,
        open_runs: Callable[[], int],
    ) -> None:
        self.contact: Literal["untried", "answers", "away"] = "untried"
        self.is_swept = False
        self.retry_at = self.answered_at = self.refused_at = 0.0
        self.sweeper = Sweeper(spool, ledger) if spool else None
        self._service = service
        self._queue = queue
        self._spool = spool
        self._ledger = ledger
        self._known_policy = known_policy
        self._log = log
        self._open_runs = open_runs
        self._backoff = _FIRST_BACKOFF
        self._look_at = 0.0
        self._saved_version = 0
        self._random = random.Random()  # The module's own belongs to the host, which may seed it.

    def send_batch(self, batch: Batch, channel: Channel) -> None:
        queue, spool = self._queue, self._spool
        if spool and not queue.is_closed:
            spool.renew_leases()
        try:
            runs = self._read(batch)
            with locked():
                version, report = self._ledger.version, self._report(len(runs))
            request = pb.ExportEnvelope(
                runs=runs, service=self._service, batch_id=batch.id, report=report
            )
            response = self._call(request, channel)
        except Exception as refusal:
            with locked():
                batch.is_active = False
                if isinstance(refusal, TooLarge) and batch.entries and not queue.is_closed:
                    queue.split(batch, str(refusal))
                else:
                    self._note_refusal(refusal)
            self.save_losses()
            return
        is_swept = bool(spool and response.sidecar_id and response.sidecar_id == spool.claim())
        with locked():
            self.is_swept = is_swept
            if is_swept and self.sweeper:
                self.sweeper.stale.clear()
            if batch.entries and not queue.is_closed:
                queue.settle(batch, response)
            self._ledger.acknowledged_version = max(self._ledger.acknowledged_version, version)
            done = spool.take_acknowledged() if spool else []
            if spool and not self._ledger.has_unreported_losses:
                done += spool.take_report_file()
        for file in done:
            file.remove()
        if monotonic() >= self._look_at:
            self.look_for_stale_files()

    def _read(self, batch: Batch) -> list[bytes]:
        runs = []
        for entry in batch.entries:
            if message := entry.read():
                runs.append(message)
                continue
            with locked():
                if not self._queue.is_closed:
                    self._queue.forget(batch, entry)
                    if message is not None:
                        why = "its file in the spool was damaged"
                        self._ledger.lose(entry.encoded, entry.account, "cut_short", why)
        return runs

    def _report(self, in_request: int) -> pb.Report:
        report = self._ledger.report()
        report.closing = self._queue.is_closed
        report.queued = max(self._queue.held_records - in_request, 0)
        report.open_runs = self._open_runs()
        report.spool_failing = bool(self._spool and self._spool.problem)
        return report

    def _call(self, request: pb.ExportEnvelope, channel: Channel) -> pb.ExportResponse:
        request.spool = self._spool.name if self._spool else ""
        response = channel.export(request.SerializeToString())
        with locked():
            self._known_policy.hear(response)
            self.contact, self.answered_at = "answers", monotonic()
            self._backoff, self.retry_at = _FIRST_BACKOFF, 0.0
        return response

    def _note_refusal(self, refusal: Exception) -> None:
        if not isinstance(refusal, Refused):  # Such as a MemoryError, which may pass too.
            refusal = Unavailable(f"a call failed ({describe(refusal)})")
        self.contact, self.is_swept, self.refused_at = "away", False, monotonic()
        self.retry_at = self.refused_at + self._backoff * self._random.uniform(0.5, 1)
        self._known_policy.doubt()
        is_lasting = self._backoff > _QUIET_BACKOFF or isinstance(refusal, Unauthorized)
        if is_lasting and self._queue.held_records:
            self._log.warn(refusal.reason, f"{refusal}. Runs wait in the queue")
        self._backoff = min(2 * self._backoff, _MAX_BACKOFF)
        if self.sweeper:
            self.sweeper.stale.clear()
            self._look_at = 0.0

    def save_losses(self) -> bool:
        """Put those on disk that the sidecar has not heard of. False if they could die with us."""
        with locked():
            ledger, spool = self._ledger, self._spool
            if not ledger.has_unreported_losses or self._saved_version == ledger.version:
                return True
            if is_saved := spool is not None and spool.save_report(ledger.report()):
                self._saved_version = ledger.version
            return is_saved

    def look_for_stale_files(self) -> None:
        self._look_at = monotonic() + HEARTBEAT_SECONDS - 1
        if self.sweeper and not self.is_swept and self.contact != "away":
            self.sweeper.look()

    def send_stale_file(self, path: Path, channel: Channel) -> None:
        assert self.sweeper
        try:
            self.sweeper.sweep(path, lambda request: self._call(request, channel))
        except Exception as refusal:
            with locked():
                self._note_refusal(refusal)
        self.save_losses()
