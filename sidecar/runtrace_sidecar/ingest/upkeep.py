"""What the sidecar does unasked: it sweeps the spool, and ends the runs of lost hosts."""

import threading
import time
from contextlib import suppress

from msgspec.structs import replace

from runtrace.contract.limits import BATCH_BYTES, BATCH_RUNS
from runtrace.contract.logs import ThrottledLog
from runtrace.contract.refusals import BadRecord, Unavailable
from runtrace_sidecar.ingest.pipeline import Ingest
from runtrace_sidecar.ingest.staging import Staged, log_bug
from runtrace_sidecar.ingest.sweeper import Sweeper
from runtrace_sidecar.journal.journal import Journal
from runtrace_sidecar.journal.open_runs import LostRun, OpenRun
from runtrace_sidecar.processors import lost_hosts

_TICK_SECONDS = 1
_LAST_SWEEP_SECONDS = 10
_MAX_STORED_BYTES = BATCH_BYTES // 8


class Upkeep:
    def __init__(
        self, journal: Journal, ingest: Ingest, sweeper: Sweeper | None, host_timeout: float
    ) -> None:
        self._open_runs = journal.open_runs
        self._writer = ingest.writer
        self._silence = ingest.silence
        self._sweeper = sweeper
        self._host_timeout = host_timeout
        self._log = ThrottledLog()
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name="upkeep", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._stopping.set()
        self._thread.join(_LAST_SWEEP_SECONDS)

    def _run(self) -> None:
        last_tick, is_last = time.monotonic(), False
        while not is_last:
            is_last = self._stopping.wait(_TICK_SECONDS)
            now = time.monotonic()
            self._silence.advance(min(now - last_tick, 2 * _TICK_SECONDS))
            last_tick = now
            try:
                with suppress(Unavailable):  # The journal has said why. The next tick tries again.
                    self._tick(is_last)
            except Exception as error:
                log_bug(error)

    def _tick(self, is_last: bool) -> None:
        silent = {} if is_last else self._silence.silent_for(self._host_timeout)
        # No host is given up while the spool may hold its endings, or the pod may take them along.
        if self._sweeper:
            self._sweeper.sweep(everything=is_last or any(map(self._open_runs.has_any, silent)))
        for instance in silent:
            while self._end_some_runs(instance):
                pass

    def _end_some_runs(self, instance: str) -> bool:
        with self._writer.turn:
            if not (silence := self._silence.silent_for(self._host_timeout).get(instance)):
                return False
            if not (found := self._open_runs.of_instance(instance, BATCH_RUNS, _MAX_STORED_BYTES)):
                self._silence.forget(instance)
                return False
            staged = {name: self._writer.stage(name) for name in {each.service for each in found}}
            losses = [self._stage_loss(each, staged[each.service], silence.since) for each in found]
            for each in staged.values():
                each.pack()
            with self._writer.commit(list(staged.values())) as ledger:
                for run in found:
                    self._open_runs.forget(run.latest.run.run_id)
                for loss in filter(None, losses):
                    self._open_runs.note_loss(loss)
                for each in staged.values():
                    runs = sum(chunk.amount.runs for chunk in each.changes.chunks)
                    ledger.count_lost_with_host(each.tally.service, runs)
        if any(losses):
            self._log.warn("lost", f"a host of {found[0].service!r} fell silent with open runs")
        return True

    def _stage_loss(self, run: OpenRun, staged: Staged, at: int) -> LostRun | None:
        run_id, part = run.latest.run.run_id, run.latest.part
        if not part or part.notice:  # It may go on elsewhere.
            return None
        segment, spans = lost_hosts.end_as_lost(run.latest, at, self._open_runs.lost_spans(run_id))
        try:
            staged.add(segment)
        except BadRecord:  # Its open spans are past a limit.
            staged.add(replace(segment, spans=[]))
        return LostRun(run_id, part.number, spans)
