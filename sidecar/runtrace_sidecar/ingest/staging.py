"""Takes one request through the processors, up to what the journal and the metrics will get."""

import traceback
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from runtrace.contract.limits import MAX_NAME_CHARS, MAX_VALUES, MIB
from runtrace.contract.logs import ThrottledLog
from runtrace.contract.model import Part, RunTrace
from runtrace.contract.policy import Policy
from runtrace.contract.refusals import TOO_MANY_VALUES, BadRecord, TooLarge
from runtrace_sidecar import allocator
from runtrace_sidecar.ingest.requests import HUGE_BYTES, Encoding, Request, Verdict
from runtrace_sidecar.journal import pauses
from runtrace_sidecar.journal.counters import Amount
from runtrace_sidecar.journal.entries import Entry, index_row, pack
from runtrace_sidecar.journal.history import Identity
from runtrace_sidecar.journal.journal import Changes, Journal
from runtrace_sidecar.journal.open_runs import open_row
from runtrace_sidecar.otlp.encoder import encode
from runtrace_sidecar.otlp.resource import SCOPE, Origin, Resources
from runtrace_sidecar.processors import lost_hosts
from runtrace_sidecar.processors.accounting import Tally
from runtrace_sidecar.processors.normalise import normalise
from runtrace_sidecar.processors.screening import screen
from runtrace_sidecar.spans import Segment

_RECORD_OVERHEAD = 256
_RECORDS_AT_ONCE = 50
_UNREADABLE = Amount(runs=1, spans=1)
_bugs = ThrottledLog()


class PartId(NamedTuple):
    run_id: str
    number: int


@dataclass
class Uncommitted:
    """What the requests that share a commit have brought so far."""

    runs: dict[str, Identity] = field(default_factory=dict)
    parts: set[PartId] = field(default_factory=set)


class Staged:
    """One request, ready to be committed. Nothing outside it has changed yet."""

    def __init__(self, journal: Journal, service: str, tally: Tally, resources: Resources) -> None:
        self.verdict = Verdict()
        self.changes = Changes()
        self.tally = tally
        self.duplicates = Amount()
        self.rejected = defaultdict[str, Amount](Amount)
        """By reason."""
        self.first_run_id = ""
        self.held_bytes = 0
        """Roughly, of its records and their encoding."""
        self._journal = journal
        self._service = service
        self._resources = resources
        self._max_bytes = self._room = journal.budget.request
        self._entries = defaultdict[Origin, list[Entry]](list)

    def take_request(self, request: Request, policy: Policy, group: Uncommitted) -> None:
        """Raises Refused. Otherwise `group` then knows of what was accepted."""
        records = request.split()
        self.held_bytes = sum(map(len, records)) + _RECORD_OVERHEAD * len(records)
        if self.held_bytes > HUGE_BYTES:
            allocator.release_free_memory()
        for index in _with_too_many_values(records, request.encoding):
            self._reject(index, BadRecord("", TOO_MANY_VALUES, "too_large"), _UNREADABLE)
        known = Uncommitted(dict(group.runs), set(group.parts))
        # A few at a time, so that they stay in the processor's cache from stage to stage.
        for start in range(0, len(records), _RECORDS_AT_ONCE):
            some = enumerate(records[start : start + _RECORDS_AT_ONCE], start)
            self._take_segments(self._process(some, request.encoding, policy), known)
        self.pack()
        if self.verdict.accepted > 1 and self.changes.size > self._max_bytes:
            raise self._too_large()
        group.runs, group.parts = known.runs, known.parts

    def _process(
        self, records: Iterable[tuple[int, Any]], encoding: Encoding, policy: Policy
    ) -> dict[int, Segment]:
        segments = {}
        for index, encoded in records:
            if index in self.verdict.rejected:
                continue
            record = None
            try:
                record = encoding.decode(encoded)
                segments[index] = screen(normalise(record), policy)
            except Exception as error:
                self._reject_record(index, record, error)
            if len(encoded) > HUGE_BYTES:
                del record
                allocator.release_free_memory()
        return segments

    def _take_segments(self, segments: dict[int, Segment], known: Uncommitted) -> None:
        run_ids = [segment.run.run_id for segment in segments.values()]
        self.first_run_id = self.first_run_id or next(iter(run_ids), "")
        known.runs |= self._journal.history.find_runs(run_ids)
        for index, segment in segments.items():
            try:
                if part := segment.part:
                    is_new = self._take_part(segment, part, known)
                else:
                    is_new = self._take_ending(segment, known)
            except BadRecord as refusal:
                refusal.run_id = segment.run.run_id
                self._reject(index, refusal, amount_of(segment))
                continue
            if self._room < 0:
                raise self._too_large()
            if is_new:
                self.verdict.accepted += 1
            else:
                self.verdict.duplicates += 1
                self.duplicates += amount_of(segment)

    def _reject_record(self, index: int, record: RunTrace[int] | None, error: Exception) -> None:
        refusal = error if isinstance(error, BadRecord) else _as_refusal(error)
        if not record:
            return self._reject(index, refusal, _UNREADABLE)
        refusal.run_id = record.run_id[:MAX_NAME_CHARS]
        self._reject(
            index, refusal, Amount(int(record.ends_run), record.ends_run + len(record.spans or ()))
        )

    def _reject(self, index: int, refusal: BadRecord, amount: Amount) -> None:
        refusal.__context__ = None  # It would keep the record alive.
        self.verdict.rejected[index] = refusal.with_traceback(None)
        self.rejected[refusal.reason] += amount

    def _take_ending(self, segment: Segment, known: Uncommitted) -> bool:
        run_id, own = segment.run.run_id, segment.run.span
        identity = Identity(own.started_at, own.ended_at, own.status)
        if earlier := known.runs.get(run_id):
            if earlier != identity:
                raise _conflict()
            return False
        self.add(segment)
        known.runs[run_id] = identity
        return True

    def _take_part(self, segment: Segment, part: Part, known: Uncommitted) -> bool:
        run_id, own = segment.run.run_id, segment.run.span
        if part.notice:
            self._keep_open(segment, part)
            return True
        lost = self._journal.open_runs.lost_spans(run_id)
        if segment.ends_run and not lost:
            return self._take_ending(segment, known)
        if (ending := known.runs.get(run_id)) and ending.started_at != own.started_at:
            raise _conflict()
        part_id = PartId(run_id, part.number)
        if part_id in known.parts or self._journal.history.has_part(*part_id):
            return False
        self.add(lost_hosts.as_continuation(segment, lost) if lost else segment)
        known.parts.add(part_id)
        if segment.ends_run:
            self.changes.true_endings.append(run_id)
        elif not part.late:
            self._keep_open(segment, part)
        return True

    def _keep_open(self, segment: Segment, part: Part) -> None:
        row = open_row(self._service, segment, part)
        self._room -= len(row.segment)
        self.changes.open_rows.append(row)
        self.changes.resumptions += pauses.resumptions(segment.run)

    def add(self, segment: Segment) -> None:
        """Export and count its ended spans. Raises BadRecord, and has then changed nothing."""
        if not (count := segment.span_count):
            return
        try:
            spans = encode(segment, self._max_bytes)
        except BadRecord:
            raise
        except Exception as error:
            raise _as_refusal(error) from None
        run = segment.run
        entry = Entry(index_row(segment, len(spans)), spans, count)
        if segment.ends_run and run.span.status == "paused":
            entry.pause_names = pauses.pause_names(run)
        if run.links or pauses.KEY in (run.span.attributes or ()):
            self.changes.resumptions += pauses.resumptions(run)
        self._entries[Origin(self._service, run.service_version, run.environment)].append(entry)
        self._room -= len(spans)
        self.tally.add(segment)

    def pack(self) -> None:
        for origin, entries in self._entries.items():
            resource = self._resources.encoded[origin]
            self.changes.chunks += pack(self._service, resource, SCOPE, entries)
        self.held_bytes += self._max_bytes - self._room

    def _too_large(self) -> TooLarge:
        limit = self._max_bytes / MIB
        return TooLarge(f"over {limit:g} MiB as OTLP, the most that the journal takes at once")


def _with_too_many_values(records: Sequence[Any], encoding: Encoding) -> set[int]:
    """The positions of those that have alone. Raises TooLarge if the others have together."""
    if any(sum(map(bound, records)) <= MAX_VALUES for bound in (len, encoding.at_most_values)):
        return set()
    found, total = set(), 0
    for index, count in enumerate(map(encoding.count_values, records)):
        if count > MAX_VALUES:
            found.add(index)
        elif (total := total + count) > MAX_VALUES:
            raise TooLarge(TOO_MANY_VALUES)
    return found


def amount_of(segment: Segment) -> Amount:
    return Amount(int(segment.ends_run), segment.span_count)


def _conflict() -> BadRecord:
    return BadRecord("runId", "a different run has this id already", "conflict")


def _as_refusal(error: Exception) -> BadRecord:
    """Left to the client's retries, a record that trips us up would block its queue."""
    log_bug(error)
    return BadRecord("", "the sidecar cannot translate it")


def log_bug(error: Exception) -> None:
    # Where, but not the message: it might quote the record.
    where = "".join(traceback.format_tb(error.__traceback__))
    _bugs.warn("bug", f"internal error, please report it: {type(error).__name__}\n{where}")
