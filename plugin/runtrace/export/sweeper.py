"""Sends the files that other processes left in a folder that the sidecar does not sweep.

A file goes only after the sidecar has answered for all of it. What is lost of a file is counted by
whoever deletes it, and so only once.
"""

from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from time import time

from google.protobuf.message import DecodeError

from runtrace.contract import from_protobuf, spool
from runtrace.contract.refusals import BadRecord, TooLarge
from runtrace.export.accounts import Ledger
from runtrace.export.spool import IgnoringDiskErrors, Spool
from runtrace.recorder.host_safety import locked
from runtrace.v1 import runtrace_pb2 as pb

Send = Callable[[pb.ExportEnvelope], object]


class Sweeper:
    def __init__(self, own: Spool, ledger: Ledger) -> None:
        self.stale = deque[Path]()
        self._own = own
        self._ledger = ledger
        self._stuck: set[Path] = set()
        """Files that we may not read or delete."""

    def look(self) -> None:
        with IgnoringDiskErrors():
            files = spool.list_files(self._own.folder(), [spool.PROTOBUF_SUFFIX])
            stale = [file.path for file in files if time() - file.modified_at > spool.STALE_SECONDS]
            with locked():
                self._stuck.intersection_update(stale)
                passed_over = self._stuck | self._own.own_paths()
                self.stale = deque(path for path in stale if path not in passed_over)

    def sweep(self, path: Path, send: Send) -> None:
        """Raises Refused if the sidecar does not take it."""
        try:
            age = time() - path.lstat().st_mtime
            if age > spool.STALE_SECONDS:  # Its writer may have come back since we looked.
                self._sweep(path, age > spool.MAX_AGE_SECONDS, send)
        except OSError:
            with locked():
                self._stuck.add(path)

    def _sweep(self, path: Path, is_expired: bool, send: Send) -> None:
        contents = spool.read_file(path)
        envelope, is_cut_short = pb.ExportEnvelope(), contents.is_cut_short
        try:
            envelope.MergeFromString(contents.whole)
        except DecodeError:
            envelope, is_cut_short = pb.ExportEnvelope(), True
        runs = envelope.runs[:]
        lost = runs if is_expired else []
        if envelope.HasField("report") or (runs and not is_expired):
            lost = lost + _send_in_pieces(envelope, [] if is_expired else runs, path.name, send)
        path.unlink()
        reason = "expired" if is_expired else "too_large"
        for run in lost:
            self._count(run, reason)
        if is_cut_short:
            self._count(b"", "cut_short")

    def _count(self, encoded: bytes, reason: str) -> None:
        is_run, spans = True, 1
        with suppress(BadRecord):  # What cannot be read counts as one run.
            run = from_protobuf.decode_run(encoded)
            is_late = run.part is not None and run.part.late
            is_run = run.status != "running" and not is_late
            spans = is_run + sum(span.status != "running" for span in run.spans or ())
        with locked():
            self._ledger.count(reason, is_run, spans)


def _send_in_pieces(
    file: pb.ExportEnvelope, runs: Sequence[bytes], batch_id: str, send: Send
) -> list[bytes]:
    """Returns the runs that are too large even alone."""
    request = pb.ExportEnvelope(runs=runs, service=file.service, batch_id=batch_id)
    if file.HasField("report"):
        request.report.CopyFrom(file.report)
        request.report.closing = True  # Or the sidecar would wait to hear more of its writer.
    try:
        send(request)
    except TooLarge:
        if not (half := len(runs) // 2):
            return list(runs)
        too_large = _send_in_pieces(file, runs[:half], f"{batch_id}.0", send)
        return too_large + _send_in_pieces(file, runs[half:], f"{batch_id}.1", send)
    return []
