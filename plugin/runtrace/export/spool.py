"""Appends runs to files that outlive the host. `contract.spool` has the layout and the lease.

Invariants:
- A file is a valid ExportEnvelope after every append, and one request's worth at most.
- Only the current file is appended to. A failed or interrupted append ends its time as that.
- A file is deleted when nothing in it is unacknowledged.
- No method raises an OSError of its own. Call all but `remove` and `renew_leases` with the lock.
"""

import os
import stat
from io import FileIO
from pathlib import Path
from time import monotonic, time, time_ns
from typing import Literal

from runtrace.contract import spool
from runtrace.contract.limits import BATCH_BYTES, BATCH_RUNS
from runtrace.export.accounts import DeferredLog
from runtrace.recorder.host_safety import reraise_if_hosts
from runtrace.v1 import runtrace_pb2 as pb

_SUFFIXES = (spool.PROTOBUF_SUFFIX, spool.JSON_SUFFIX)
_MAX_FILES = 10_000
"""Listing more would hold up the host."""
_FILES_PER_LIMIT = 32
"""A writer measures the folder only when it starts a file, so it overshoots by one at most."""
_RETRY_SECONDS = 0.25
_TOUCH_SECONDS = 1


class IgnoringDiskErrors:
    """Like `suppress(OSError)`, except that a signal handler's TimeoutError is one too."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if isinstance(error, OSError):
            reraise_if_hosts(error)
        return isinstance(error, OSError)


class OwnFile:
    def __init__(self, folder: Path) -> None:
        self.path = folder / f"{time_ns():020d}-{os.urandom(6).hex()}{spool.PROTOBUF_SUFFIX}"
        self.size = self.records = self.unacknowledged = 0
        self.renewed_at = time()
        self.stream = FileIO(self.path, "xb", opener=lambda path, how: os.open(path, how, 0o600))

    def share(self) -> None:
        """Call it once the file is kept somewhere, so that an interruption cannot leak it."""
        with IgnoringDiskErrors():
            if self.path.parent.stat().st_mode & stat.S_IWGRP:
                os.fchmod(self.stream.fileno(), 0o660)

    def is_leased(self) -> bool:
        return 0 <= time() - self.renewed_at < spool.LEASE_SECONDS

    def write(self, data: bytes) -> bool:
        """Whether nobody can have deleted the file first. Raises OSError."""
        started_at = time()
        if self.stream.closed:  # By a signal handler that has just ended a run, or flushed.
            return False
        written = self.stream.write(data)
        if written != len(data):
            self.stream.truncate(self.size)
            raise OSError("the disk is full")
        self.size += written
        self.records += 1
        is_leased = self.is_leased()
        self.renewed_at = started_at
        return is_leased

    def close(self) -> None:
        with IgnoringDiskErrors():
            self.stream.close()

    def remove(self) -> None:
        self.close()
        with IgnoringDiskErrors():
            self.path.unlink()


class Spool:
    """One process's files in one destination's folder."""

    def __init__(
        self, root: Path | None, name: str, service: str, max_bytes: int, log: DeferredLog
    ) -> None:
        self.name = name
        self.problem: Literal["", "full", "unusable"] = ""
        """Why the last append failed."""
        self._root = root
        self._service = service
        self._header = pb.ExportEnvelope(service=service).SerializeToString()
        self._max_bytes = max_bytes
        self._max_file_bytes = min(BATCH_BYTES * 7 // 8, max_bytes // _FILES_PER_LIMIT)
        self._log = log
        self._files: list[OwnFile] = []
        self._current: OwnFile | None = None
        self._report_file: OwnFile | None = None
        self._room = 0
        self._retry_at = 0.0

    def folder(self) -> Path:
        """Made if need be, and checked each time: it may have been cleaned away. Raises OSError."""
        folder = spool.prepare_root(self._root) / self.name
        spool.make_shared_folder(folder)
        return folder

    def prepare(self) -> None:
        """A sidecar can only claim a folder that is there."""
        try:
            self.folder()
        except OSError as error:
            self._note_unusable(error)

    def claim(self) -> str:
        """The id of the sidecar that says it sweeps this folder."""
        with IgnoringDiskErrors():
            return (self.folder() / spool.CLAIM_FILE).read_text(errors="replace").strip()
        return ""

    def own_paths(self) -> set[Path]:
        return {file.path for file in (*self._files, self._report_file) if file}

    def append(self, run: bytes, *, past_limit: bool = False) -> OwnFile | None:
        """The file that now ends with this run, or None, with `problem` set."""
        if self.problem and not past_limit and monotonic() < self._retry_at:
            return None
        envelope = pb.ExportEnvelope()  # Cheaper than the constructor's keyword.
        envelope.runs.append(run)
        record = envelope.SerializeToString()
        file, self._current = self._current, None
        try:
            if not (file and self._fits(file, len(record)) and file.write(record)):
                file = self._start_file(record, past_limit)
        except OSError as error:
            self._note_unusable(error)
            return None
        if file:
            self._room -= len(record)
            self._current, self.problem = file, ""
        return file

    def _fits(self, file: OwnFile, size: int) -> bool:
        has_room = size <= self._room and file.size + size <= self._max_file_bytes
        return has_room and file.records < BATCH_RUNS and file.is_leased()

    def _start_file(self, record: bytes, past_limit: bool) -> OwnFile | None:
        for earlier in self._files:
            if not earlier.stream.closed:
                earlier.close()
        folder = self.folder()
        found = spool.list_files(folder, _SUFFIXES)
        self._room = self._max_bytes - sum([each.size for each in found]) - len(self._header)
        if (len(record) > self._room or len(found) >= _MAX_FILES) and not past_limit:
            self._note_problem("full", f"{folder} is full")
            return None
        self._files.append(file := OwnFile(folder))
        file.share()
        file.write(self._header + record)
        return file

    def _note_unusable(self, error: OSError) -> None:
        reraise_if_hosts(error)
        self._note_problem("unusable", f"it cannot be written ({error}); set RUNTRACE_SPOOL_DIR")
        for file in self.take_acknowledged():
            file.remove()

    def _note_problem(self, problem: Literal["full", "unusable"], cause: str) -> None:
        if problem != self.problem:
            self._log.warn("spool", f"runs cannot wait in the spool, since {cause}")
        self.problem, self._retry_at = problem, monotonic() + _RETRY_SECONDS

    def take_acknowledged(self) -> list[OwnFile]:
        """The files to `remove`."""
        done = [file for file in self._files if not file.unacknowledged]
        self._files = [file for file in self._files if file.unacknowledged]
        if self._current in done:
            self._current = None
        return done

    def renew_leases(self) -> None:
        for file in (*self._files, self._report_file):
            if file and (now := time()) - file.renewed_at > _TOUCH_SECONDS:
                with IgnoringDiskErrors():
                    os.utime(file.path)
                    if file.is_leased():  # Otherwise a sweeper may be about to delete it.
                        file.renewed_at = now

    def save_report(self, report: pb.Report) -> bool:
        """In place, since its counts, and so its length, only grow."""
        data = pb.ExportEnvelope(service=self._service, report=report).SerializeToString()
        with IgnoringDiskErrors():
            if (earlier := self._report_file) and not earlier.stream.closed:
                earlier.stream.seek(0)
                if earlier.write(data):
                    return True
            self._report_file = OwnFile(self.folder())
            self._report_file.share()
            if earlier:
                earlier.remove()
            self._report_file.write(data)
            return True
        return False

    def take_report_file(self) -> list[OwnFile]:
        file, self._report_file = self._report_file, None
        return [file] if file else []

    def give_up_files(self) -> None:
        """Make them anyone's to send at once."""
        for file in self.take_acknowledged():
            file.remove()
        stale_since = time() - spool.STALE_SECONDS
        for file in self.close_files():
            with IgnoringDiskErrors():
                os.utime(file.path, (stale_since, stale_since))

    def close_files(self) -> list[OwnFile]:
        """Safe in a forked child, where it leaves the parent's files as they are."""
        files = [file for file in (*self._files, self._report_file) if file]
        self._files, self._current = [], None
        for file in files:
            file.close()
        return files
