"""Takes in the runs that hosts left in the spool. contract/spool.py has the rules."""

import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import msgspec
from google.protobuf.message import DecodeError

from runtrace.contract import from_json, from_protobuf, spool
from runtrace.contract.limits import BATCH_BYTES, BATCH_RUNS
from runtrace.contract.logs import ThrottledLog
from runtrace.contract.model import JsonForm, Loss, Report
from runtrace.contract.refusals import BadRecord, TooLarge
from runtrace.contract.spool import SpoolFile
from runtrace.v1 import runtrace_pb2 as pb
from runtrace_sidecar.ingest.pipeline import Ingest
from runtrace_sidecar.ingest.requests import JSON, PROTOBUF, Encoding, Request
from runtrace_sidecar.ingest.spool_folders import SUFFIXES, SpoolFolders
from runtrace_sidecar.ingest.staging import amount_of
from runtrace_sidecar.journal.counters import Amount
from runtrace_sidecar.processors.normalise import normalise

# A live writer may hold more of its runs than it has spooled, and tries again within a second.
_HEAD_START_SECONDS = 2
_ONE_RUN = Amount(runs=1, spans=1)


class _Header(JsonForm):
    service: str | None = None
    report: Report | None = None


class _Found(NamedTuple):
    header: _Header
    records: Sequence[Any]
    encoding: Encoding


class Sweeper:
    """Used by one thread."""

    def __init__(self, folders: SpoolFolders, ingest: Ingest) -> None:
        self._folders = folders
        self._ingest = ingest
        self._begins_at = time.monotonic() + _HEAD_START_SECONDS
        self._taken: set[SpoolFile] = set()
        """Those that could not be deleted, or might still grow."""
        self._log = ThrottledLog()

    def sweep(self, *, everything: bool) -> None:
        """With `everything`, also read the files that are still in use. Raises Unavailable."""
        if not everything and time.monotonic() < self._begins_at:
            return
        still_there = set()
        for file in self._files():
            is_stale = time.time() - file.modified_at >= spool.STALE_SECONDS
            if not (is_stale or everything):
                continue
            try:
                # Looked at again, since the files before it may have taken long.
                if is_stale and file.path.lstat().st_mtime != file.modified_at:
                    continue
                if file not in self._taken:
                    self._take(file, is_stale)
                if is_stale:
                    still_there.add(file)
                    file.path.unlink()
                    still_there.remove(file)
            except FileNotFoundError:
                continue
            except OSError as error:
                self._log.warn("file", f"cannot sweep the spool: {error}; check its permissions")
        self._taken = still_there

    def _files(self) -> Iterator[SpoolFile]:
        for folder in self._folders.ours():
            try:
                yield from spool.list_files(folder, SUFFIXES)
            except OSError as error:
                self._log.warn("file", f"cannot sweep the spool: {error}; check its permissions")

    def _take(self, file: SpoolFile, is_stale: bool) -> None:
        whole, is_cut_short = spool.read_file(file.path)
        try:
            found = _read_json(whole) if file.path.suffix == spool.JSON_SUFFIX else _read(whole)
        except (DecodeError, msgspec.DecodeError, UnicodeDecodeError):
            found, is_cut_short = _read(b""), True
        if found.header.report:
            self._submit(found._replace(records=[]), None, found.header.report)
        if time.time() - file.modified_at > spool.MAX_AGE_SECONDS:
            self._drop(file, found, "expired", sum(_amounts(found), Amount()))
        else:
            for start, records in _batches(found.records):
                name = file.path.name + (f"#{start}" if start else "")
                self._submit_in_halves(found._replace(records=records), name)
        if is_cut_short and is_stale:
            self._drop(file, found, "cut_short", _ONE_RUN)

    def _drop(self, file: SpoolFile, found: _Found, reason: str, amount: Amount) -> None:
        """As a report in the file's name, so that it counts once however often it is swept."""
        loss = Loss("dropped", "spool", reason, amount.runs, amount.spans)
        self._submit(found._replace(records=[]), None, Report(file.path.name, losses=[loss]))

    def _submit_in_halves(self, found: _Found, batch_id: str) -> None:
        try:
            self._submit(found, batch_id, None)
        except TooLarge:
            if not (half := len(found.records) // 2):
                loss = Loss("failed", "plugin", "too_large", 1)
                return self._submit(
                    found._replace(records=[]), None, Report(batch_id, losses=[loss])
                )
            self._submit_in_halves(found._replace(records=found.records[:half]), batch_id + "a")
            self._submit_in_halves(found._replace(records=found.records[half:]), batch_id + "b")

    def _submit(self, found: _Found, batch_id: str | None, report: Report | None) -> None:
        request = Request(
            found.header.service,
            batch_id,
            report,
            lambda: found.records,
            found.encoding,
            is_swept=True,
        )
        self._ingest.submit(request).result()


def _read(whole: bytes) -> _Found:
    envelope = pb.ExportEnvelope.FromString(whole)
    report = from_protobuf.decode_report(envelope.report) if envelope.HasField("report") else None
    return _Found(_Header(envelope.service, report), envelope.runs[:], PROTOBUF)


def _read_json(whole: bytes) -> _Found:
    first, *lines = from_json.replace_unpaired_surrogates(whole).split(b"\n")
    header = msgspec.json.decode(first or b"{}", type=_Header)
    return _Found(header, list(filter(None, lines)), JSON)


def _amounts(found: _Found) -> Iterator[Amount]:
    for record in found.records:
        try:
            yield amount_of(normalise(found.encoding.decode(record)))
        except BadRecord:
            yield _ONE_RUN


def _batches(records: Sequence[Any]) -> Iterator[tuple[int, Sequence[Any]]]:
    start = size = 0
    for end, record in enumerate(records, 1):
        size += len(record)
        if end == len(records) or end - start == BATCH_RUNS or size >= BATCH_BYTES:
            yield start, records[start:end]
            start, size = end, 0
