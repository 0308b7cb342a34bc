"""The one pipeline behind every receiver: stage, commit, count, answer.

A request is answered only after its commit's fsync. Those that queue up meanwhile share the next,
and only one commit's worth of runs is decoded at a time.
"""

import queue
import threading
from collections import Counter
from concurrent.futures import Future
from typing import NamedTuple

from runtrace.contract.labels import label
from runtrace.contract.logs import ThrottledLog
from runtrace.contract.policy import Policy
from runtrace.contract.refusals import LossKind, Refused, Unavailable
from runtrace_sidecar.ingest.requests import Request, Verdict
from runtrace_sidecar.ingest.silence import SilenceWatch
from runtrace_sidecar.ingest.spool_folders import SpoolFolders
from runtrace_sidecar.ingest.staging import Staged, Uncommitted, log_bug
from runtrace_sidecar.ingest.writer import Writer
from runtrace_sidecar.journal.counters import Amount
from runtrace_sidecar.journal.journal import Journal
from runtrace_sidecar.journal.ledger import Ledger
from runtrace_sidecar.metrics.plugins import Plugins


class _Submitted(NamedTuple):
    request: Request
    answer: Future[Verdict]


class _Ready(NamedTuple):
    request: Request
    answer: Future[Verdict]
    staged: Staged


class Ingest:
    def __init__(
        self,
        journal: Journal,
        policy: Policy,
        *,
        spool: SpoolFolders | None = None,
    ) -> None:
        self.policy = policy
        self.writer = Writer(journal)
        self.plugins = Plugins()
        self.silence = SilenceWatch(journal.open_runs.instances())
        self.refused_requests = Counter({each.reason: 0 for each in Refused.__subclasses__()})
        self._journal = journal
        self._spool = spool
        self._log = ThrottledLog()
        self._queue = queue.SimpleQueue[_Submitted | None]()
        self._thread = threading.Thread(target=self._run, name="ingest", daemon=True)
        self._thread.start()

    def submit(self, request: Request) -> Future[Verdict]:
        """The future fails only with a `Refused`."""
        if request.report and not request.is_swept:
            self.silence.hear(request.report)
        answer = Future[Verdict]()
        answer.set_running_or_notify_cancel()
        self._queue.put(_Submitted(request, answer))
        return answer

    def is_alive(self) -> bool:
        return self._thread.is_alive()

    def close(self) -> None:
        self._queue.put(None)
        self._thread.join()

    def _run(self) -> None:
        while self._take_group():
            pass

    def _take_group(self) -> bool:
        """False once the queue is closed."""
        group: list[_Ready] = []
        uncommitted, room = Uncommitted(), self._journal.budget.group
        submitted = self._queue.get()
        with self.writer.turn:
            while submitted:
                try:
                    staged = self._stage(submitted.request, uncommitted)
                    group.append(_Ready(*submitted, staged))
                    room -= staged.held_bytes
                except Exception as error:
                    _refuse(submitted.answer, error)
                if room <= 0 or self._queue.empty():
                    break
                submitted = self._queue.get()
            self._commit_and_answer(group)
        return submitted is not None

    def _stage(self, request: Request, uncommitted: Uncommitted) -> Staged:
        staged = self.writer.stage(request.service)
        # The report comes first: it is taken even when the runs are refused.
        if report := request.report:
            with self._journal.database.counting() as ledger:
                self.plugins.count(staged.tally.service, report, ledger)
            if not request.is_swept:
                self.plugins.hear(staged.tally.service, report)
        staged.take_request(request, self.policy, uncommitted)
        return staged

    def _commit_and_answer(self, group: list[_Ready]) -> None:
        try:
            if any(each.staged.verdict != Verdict() for each in group):
                with self.writer.commit([each.staged for each in group]) as ledger:
                    for each in group:
                        self._count_left_out(each.request, each.staged, ledger)
        except Exception as error:
            return self._defer(group, error)
        for request, answer, staged in group:
            for row in staged.changes.open_rows:
                self.silence.expect(row.instance, is_live=not request.is_swept)
            if self._spool and request.spool:
                staged.verdict.sidecar_id = self._spool.claim(request.spool, staged.first_run_id)
            answer.set_result(staged.verdict)

    def _count_left_out(self, request: Request, staged: Staged, ledger: Ledger) -> None:
        service, batch_id = staged.tally.service, label(request.batch_id)
        ledger.count("duplicates", staged.duplicates)
        for reason, amount in staged.rejected.items():
            if batch_id:  # A batch that is sent again counts once.
                runs = ledger.advance(amount.runs, batch_id, reason)
                amount = Amount(runs, ledger.advance(amount.spans, batch_id, reason, "spans"))
            ledger.count("received", amount)
            ledger.lose(LossKind("failed", "sidecar", reason), service, amount)
        if first := next(iter(staged.verdict.rejected.values()), None):
            self._log.warn(first.reason, f"refused a run of {service!r}: {first}")

    def _defer(self, group: list[_Ready], error: Exception) -> None:
        with self._journal.database.counting(fsync=False) as ledger:
            for each in group:
                for chunk in each.staged.changes.chunks:
                    ledger.count("deferred", chunk.amount)
        for each in group:
            _refuse(each.answer, error)


def _refuse(answer: Future[Verdict], error: Exception) -> None:
    if not isinstance(error, Refused):
        log_bug(error)
        error = Unavailable("the sidecar met an internal error")
    # A new exception: the old one's traceback holds the body, in a cycle with the future.
    answer.set_exception(type(error)(*error.args))
