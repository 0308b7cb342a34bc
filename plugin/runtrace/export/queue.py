"""The bounded queue between a host and its sidecar. A record is a run, or a part of one.

Invariants:
- `put` never waits for the network. When it returns, the record is in the spool if that works.
- Every run that was put is exported, failed, dropped, queued or active, and only one of these.
- A record counts against the bounds until it is settled. Past them the newest is dropped, except
  that the ending of a run that has sent parts always gets through, if need be without its spans.
- A batch keeps its records and its id across retries, so the sidecar counts its rejections once.
- Call every method with the lock.
"""

import os
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field

from msgspec import Struct
from msgspec.structs import replace

from runtrace.contract.limits import BATCH_BYTES, BATCH_RUNS, MAX_RUN_BYTES, MIB
from runtrace.export.accounts import Account, Ledger, LostRun
from runtrace.export.spool import OwnFile, Spool
from runtrace.recorder.encode import without_spans
from runtrace.recorder.parts import Encoded
from runtrace.v1 import runtrace_pb2 as pb

_BATCH_BYTES = BATCH_BYTES * 7 // 8
"""With its envelope, a batch passes a proxy that allows 1 MiB."""
_PARTS_IN_MEMORY_BYTES = 2 * MIB
"""While more than this is held, further parts wait only on disk."""


@dataclass(frozen=True)
class Limits:
    max_queued: int
    max_queued_bytes: int
    concurrency: int


class OnDisk(Struct, gc=False):
    offset: int
    digest: int


class Entry(Struct, gc=False):
    encoded: Encoded
    account: Account
    number: int
    size: int
    file: OwnFile | None
    only_on_disk: OnDisk | None = None

    @property
    def is_safe(self) -> bool:
        """All of it would outlive the host."""
        return self.file is not None and self.encoded.message is self.encoded.for_disk

    def read(self) -> bytes | None:
        """None if a sweeper has sent it and deleted its file, and empty if it is damaged."""
        if not (self.file and self.only_on_disk):
            return self.encoded.message
        try:
            with self.file.path.open("rb") as stream:
                stream.seek(self.only_on_disk.offset)
                message = stream.read(self.size)
        except FileNotFoundError:
            return None
        return message if hash(message) == self.only_on_disk.digest else b""


@dataclass(eq=False)
class Batch:
    entries: list[Entry]
    id: str = field(default_factory=lambda: os.urandom(12).hex())
    is_active: bool = True


class ExportQueue:
    def __init__(self, limits: Limits, spool: Spool | None, ledger: Ledger) -> None:
        self.last_number = self.held_records = 0
        self.is_closed = False
        self._limits = limits
        self._spool = spool
        self._ledger = ledger
        self._waiting = deque[Entry]()
        self._batches: list[Batch] = []
        self._held_runs = self._held_bytes = self._waiting_bytes = 0
        # Half of a small queue is a batch too: lingering must not be what fills the queue.
        self._full_batch_records = min(BATCH_RUNS, limits.max_queued / 2)
        self._full_batch_bytes = min(_BATCH_BYTES, limits.max_queued_bytes / 2)

    # The host's side

    def put(self, encoded: Encoded, account: Account, is_sidecar_away: bool) -> Entry | None:
        """None if it was lost, or had been put before."""
        if encoded.is_taken:
            return None
        size, limits, spool = len(encoded.for_disk), self._limits, self._spool
        if encoded.problem:
            return self._refuse(encoded, account, encoded.problem_reason, encoded.problem)
        if size > MAX_RUN_BYTES or size > limits.max_queued_bytes:
            return self._refuse(encoded, account, "too_large", f"it takes {size / MIB:.1f} MiB")
        has_no_place = encoded.is_run and self._held_runs >= limits.max_queued
        if has_no_place or self._held_bytes + size > limits.max_queued_bytes:
            message = "the queue is full; is the sidecar keeping up?"
            return self._refuse(encoded, account, "queue_full", message)
        file = spool.append(encoded.for_disk) if spool else None
        if not file and self.is_closed:
            return self._refuse(encoded, account, "shutdown", "it ended after shutdown")
        if spool and spool.problem == "full" and is_sidecar_away:
            message = "the spool is full, and the sidecar is away"
            return self._refuse(encoded, account, "queue_full", message)
        return self._add(encoded, account, file)

    def _add(self, encoded: Encoded, account: Account, file: OwnFile | None) -> Entry:
        size = len(encoded.for_disk)
        entry = Entry(encoded, account, self.last_number + 1, size, file)
        if not encoded.is_run and self._held_bytes > _PARTS_IN_MEMORY_BYTES:
            _leave_on_disk(entry)
        # No call until the last line, so that a signal handler finds all of this done or none.
        encoded.is_taken = encoded.is_queued = True
        account.held_records += 1
        account.held_runs += encoded.is_run
        if file:
            file.unacknowledged += 1
        if not self.is_closed:
            self.last_number += 1
            self.held_records += 1
            self._held_runs += encoded.is_run
            self._held_bytes += size
            self._waiting_bytes += size
            self._waiting.append(entry)
        return entry

    def _refuse(self, encoded: Encoded, account: Account, reason: str, why: str) -> Entry | None:
        if not (encoded.follows_parts and encoded.for_disk and reason != "shutdown"):
            self._ledger.lose(encoded, account, reason, why)
            return None
        message = without_spans(encoded.for_disk)
        file = self._spool.append(message, past_limit=True) if self._spool else None
        if self.is_closed and not file:
            return self._refuse(encoded, account, "shutdown", "it ended after shutdown")
        spans = replace(encoded, is_run=False, spans=encoded.spans - 1)
        encoded.message = encoded.for_disk = message
        encoded.spans, encoded.follows_parts = 1, False
        entry = self._add(encoded, account, file)
        if spans.spans:
            self._ledger.lose(spans, account, reason, why)
        return entry

    @property
    def has_waiting(self) -> bool:
        return bool(self._waiting)

    @property
    def has_full_batch(self) -> bool:
        is_long = len(self._waiting) >= self._full_batch_records
        return is_long or self._waiting_bytes >= self._full_batch_bytes

    def holds(self, account: Account | None, up_to: int) -> bool:
        """Whether a record with this number or a lower one may be unacknowledged."""
        if account and (self.is_closed or not account.held_records):
            return account.held_records > 0
        if self._waiting and self._waiting[0].number <= up_to:
            return True
        return any(batch.entries[0].number <= up_to for batch in self._batches)

    def is_safe(self) -> bool:
        return all(entry.is_safe for entry in self._entries())

    def active_runs(self, account: Account) -> int:
        active = (entry for batch in self._batches if batch.is_active for entry in batch.entries)
        return sum(entry.encoded.is_run for entry in active if entry.account is account)

    def _entries(self) -> Iterator[Entry]:
        for batch in self._batches:
            yield from batch.entries
        yield from self._waiting

    # The exporter's side

    def take_retry(self) -> Batch | None:
        for batch in self._batches:
            if not batch.is_active:
                batch.is_active = True
                return batch
        return None

    @property
    def has_retry(self) -> bool:
        return not all(batch.is_active for batch in self._batches)

    def take(self) -> Batch:
        """An empty one carries only the report."""
        batch, waiting, size = Batch([]), self._waiting, 0
        while waiting and len(batch.entries) < BATCH_RUNS:
            size += len(waiting[0].encoded.message) or waiting[0].size
            if batch.entries and size > _BATCH_BYTES:
                break
            self._waiting_bytes -= waiting[0].size
            batch.entries.append(waiting.popleft())
        if batch.entries:
            self._batches.append(batch)
        return batch

    def split(self, batch: Batch, why: str) -> None:
        """It was too large. A record that is too large alone has failed."""
        entries, half = batch.entries, len(batch.entries) // 2
        if half:
            at = self._batches.index(batch)
            halves = [Batch(each, is_active=False) for each in (entries[:half], entries[half:])]
            self._batches[at : at + 1] = halves
        else:
            [entry] = entries
            self.forget(batch, entry)
            if bare := self._refuse(entry.encoded, entry.account, "too_large", why):
                self._waiting_bytes -= bare.size
                self._batches.append(Batch([self._waiting.pop()], is_active=False))

    def forget(self, batch: Batch, entry: Entry) -> None:
        self._release(entry)
        batch.entries = [each for each in batch.entries if each is not entry]
        if not batch.entries:
            self._batches.remove(batch)

    def settle(self, batch: Batch, response: pb.ExportResponse) -> None:
        """The sidecar has counted its own rejections, so they are not reported to it."""
        self._batches.remove(batch)
        rejections = {each.index: each for each in response.rejected}
        for index, entry in enumerate(batch.entries):
            self._release(entry)
            encoded = entry.encoded
            if rejection := rejections.get(index):
                message = "; ".join(map(_describe, rejection.issues))
                loss = LostRun(encoded.run_id, "failed", rejection.reason, message)
                entry.account.lose(loss, encoded.is_run)
                self._ledger.warn_of(loss, encoded.is_run)
            else:
                entry.account.exported += encoded.is_run

    def _release(self, entry: Entry) -> None:
        self.held_records -= 1
        self._held_runs -= entry.encoded.is_run
        self._held_bytes -= entry.size
        entry.account.held_records -= 1
        entry.account.held_runs -= entry.encoded.is_run
        if entry.file:
            entry.file.unacknowledged -= 1

    def close(self) -> int:
        """Drop what the spool cannot take. The rest stays queued: returns how many runs that is."""
        left = list(self._entries())
        self.is_closed, self._batches, self._waiting = True, [], deque()
        for entry in left:
            if not entry.file and self._spool:
                entry.file = self._spool.append(entry.encoded.for_disk)
                if entry.file:
                    entry.file.unacknowledged += 1
            if not entry.file:
                self._release(entry)
                self._ledger.lose(entry.encoded, entry.account, "shutdown", "it was left unsent")
        spooled = self._held_runs
        self.held_records = self._held_runs = self._held_bytes = self._waiting_bytes = 0
        return spooled


def _leave_on_disk(entry: Entry) -> None:
    if entry.file and entry.is_safe:
        entry.only_on_disk = OnDisk(entry.file.size - entry.size, hash(entry.encoded.message))
        entry.encoded = replace(entry.encoded, message=b"", for_disk=b"")


def _describe(issue: pb.Issue) -> str:
    return f"{issue.path}: {issue.message}" if issue.path else issue.message
