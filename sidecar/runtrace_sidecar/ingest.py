"""The one pipeline behind both doors: decode, translate, deduplicate, commit, count.

One thread does all of it. So only one commit's worth of runs is decoded at a time, the tallies
need no lock, and requests that queue up meanwhile share the next fsync.
"""

import queue
import threading
import traceback
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from runtrace.contract.labels import label
from runtrace.contract.limits import BATCH_BYTES, MIB
from runtrace.contract.logs import ThrottledLog
from runtrace.contract.model import Report, RunTrace
from runtrace.contract.refusals import BadRecord, Refused, TooLarge, Unavailable
from runtrace_sidecar.journal.ledger import Ledger
from runtrace_sidecar.journal.schema import Payload, RunRow, State
from runtrace_sidecar.journal.store import Journal, NewBatch
from runtrace_sidecar.metrics.plugins import Plugins
from runtrace_sidecar.metrics.tally import Tally
from runtrace_sidecar.translate.mapping import MAX_FIELD_CHARS
from runtrace_sidecar.translate.policy import Policy
from runtrace_sidecar.translate.resource import SCOPE, Resources
from runtrace_sidecar.translate.translator import Translated, Translator


class Request(NamedTuple):
    """What a door hands in. `split` gives the records, and `decode` turns one into a run."""

    service: str | None
    batch_id: str | None
    report: Report | None
    split: Callable[[], Sequence[Any]]
    decode: Callable[[Any], RunTrace[int]]


@dataclass
class Verdict:
    accepted: int = 0
    duplicates: int = 0
    rejected: dict[int, BadRecord] = field(default_factory=dict)


@dataclass
class _Work:
    request: Request
    answer: Future[Verdict]
    service: str
    label: str = ""
    held_bytes: int = 0
    """Roughly, of its records and their translation."""
    verdict: Verdict = field(default_factory=Verdict)
    fresh: list[Translated] = field(default_factory=list)
    batches: list[NewBatch] = field(default_factory=list)


class Ingest:
    def __init__(self, journal: Journal, policy: Policy, *, embedded: bool) -> None:
        self.tally = Tally()
        self.plugins = Plugins()
        self.refused_requests = Counter({each.reason: 0 for each in Refused.__subclasses__()})
        self._journal = journal
        self._state: State = "local" if embedded else "pending"
        self._translator = Translator(policy, journal.budget.request)
        self._resources = Resources()
        self._log = ThrottledLog()
        self._queue = queue.SimpleQueue[_Work | None]()
        self._thread = threading.Thread(target=self._run, name="ingest", daemon=True)
        with journal.noting() as ledger:
            ledger.service(self._resources.default_service)
        self._thread.start()

    def submit(self, request: Request) -> Future[Verdict]:
        """The future fails only with a `Refused`."""
        work = _Work(request, Future(), self._resources.service(request.service))
        work.answer.set_running_or_notify_cancel()
        self._queue.put(work)
        return work.answer

    def is_alive(self) -> bool:
        return self._thread.is_alive()

    def close(self) -> None:
        self._queue.put(None)
        self._thread.join()

    def _run(self) -> None:
        while self._take_group():
            pass

    def _take_group(self) -> bool:
        group: list[_Work] = []
        in_group: dict[str, tuple[int, int, str]] = {}
        room = self._journal.budget.group
        while work := self._queue.get():
            try:
                self._prepare(work, in_group)
                group.append(work)
            except Exception as error:
                self._refuse([work], error)
            room -= work.held_bytes
            if room <= 0 or self._queue.empty():
                break
        try:
            self._commit(group)
        except Exception as error:
            self._refuse(group, error)
        return work is not None

    def _prepare(self, work: _Work, in_group: dict[str, tuple[int, int, str]]) -> None:
        # The report comes first: it is taken even when the runs are refused.
        with self._journal.noting() as ledger:
            work.label = ledger.service(work.service)
            if work.request.report:
                self.plugins.take(work.label, work.request.report, ledger)
        translated = self._translate(work)
        known = self._journal.find([each.run.run_id for each in translated.values()]) | in_group
        for index, each in translated.items():
            run = each.run
            identity = (run.started_at, run.ended_at, run.status)
            earlier = known.setdefault(run.run_id, identity)
            if earlier is identity:
                work.fresh.append(each)
            elif earlier == identity:
                work.verdict.duplicates += 1
            else:
                work.verdict.rejected[index] = BadRecord(
                    "runId", "a different run has this id already", "conflict", run.run_id
                )
        work.verdict.accepted = len(work.fresh)
        work.batches = self._pack(work.service, work.fresh)
        if len(work.fresh) > 1 and sum(b.size for b in work.batches) > self._journal.budget.request:
            raise self._too_large()
        work.held_bytes += sum(batch.otlp_size for batch in work.batches)
        in_group.update(known)

    def _translate(self, work: _Work) -> dict[int, Translated]:
        translated = {}
        decode, translate = work.request.decode, self._translator.translate
        room = self._journal.budget.request
        records = work.request.split()
        work.held_bytes = sum(map(len, records)) + 256 * len(records)
        for index, record in enumerate(records):
            try:
                translated[index] = each = translate(decode(record))
            except BadRecord as refusal:
                refusal.__context__ = None
                work.verdict.rejected[index] = refusal.with_traceback(None)
            except Exception as error:
                # Left to the client's retries, a record that trips us up would block its queue.
                self._log_bug(error)
                work.verdict.rejected[index] = BadRecord("", "the sidecar cannot translate it")
            else:
                if (room := room - len(each.spans)) < 0:
                    raise self._too_large()
        return translated

    def _too_large(self) -> TooLarge:
        limit = self._journal.budget.request / MIB
        return TooLarge(f"over {limit:g} MiB as OTLP, the most that the journal takes at once")

    def _pack(self, service: str, runs: list[Translated]) -> list[NewBatch]:
        batches: list[NewBatch] = []
        start = size = 0
        for end, each in enumerate(runs, 1):
            size += len(each.spans)
            if end == len(runs) or size + len(runs[end].spans) > BATCH_BYTES:
                some = runs[start:end]
                spans = b"".join([each.spans for each in some])
                payload = Payload(self._resources.encoded[service], SCOPE, spans)
                batches.append(NewBatch.of(service, payload, list(map(_row, some))))
                start, size = end, 0
        return batches

    def _commit(self, group: list[_Work]) -> None:
        if any(work.verdict != Verdict() for work in group):
            with self._journal.transaction() as ledger:
                self._journal.append([b for work in group for b in work.batches], self._state)
                for work in group:
                    self._count_left_out(work, ledger)
            self._journal.has_work.set()
        for work in group:
            for each in work.fresh:
                self.tally.add(work.label, each.run, each.trace_id)
        for work in group:
            work.answer.set_result(work.verdict)

    def _count_left_out(self, work: _Work, ledger: Ledger) -> None:
        ledger.add(work.verdict.duplicates, "duplicates")
        rejected, batch_id = work.verdict.rejected.values(), label(work.request.batch_id)
        for reason, count in Counter(each.reason for each in rejected).items():
            new = ledger.advance(count, batch_id, reason) if batch_id else count
            ledger.add(new, "received")
            ledger.lose(new, "failed", work.label, "sidecar", reason)
        if first := next(iter(rejected), None):
            self._log.warn(first.reason, f"refused a run of {work.label!r}: {first}")

    def _refuse(self, group: list[_Work], error: Exception) -> None:
        if not isinstance(error, Refused):
            self._log_bug(error)
            error = Unavailable("the sidecar met an internal error")
        with self._journal.noting(fsync=False) as ledger:
            if isinstance(error, Unavailable):
                ledger.add(sum(len(work.fresh) for work in group), "deferred")
        for work in group:
            # A new exception: the old one's traceback holds the body, in a cycle with the future.
            work.answer.set_exception(type(error)(*error.args))

    def _log_bug(self, error: Exception) -> None:
        # Where, but not the message: it might quote the record.
        where = "".join(traceback.format_tb(error.__traceback__))
        self._log.warn("bug", f"internal error, please report it: {type(error).__name__}\n{where}")


def _row(translated: Translated) -> RunRow:
    run = translated.run
    return (
        run.run_id,
        run.started_at,
        run.ended_at,
        run.status,
        translated.trace_id,
        (run.kind or "")[:MAX_FIELD_CHARS],
        run.name[:MAX_FIELD_CHARS],
        (run.code or "")[:MAX_FIELD_CHARS],
        (run.session_id or "")[:MAX_FIELD_CHARS],
        len(translated.spans),
    )
