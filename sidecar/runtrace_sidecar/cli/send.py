"""`runtrace send`."""

import io
import os
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO

from runtrace.contract.limits import BATCH_BYTES, BATCH_RUNS
from runtrace_sidecar.cli.client import Client, Oversized, Unanswered
from runtrace_sidecar.cli.records import read_records
from runtrace_sidecar.cli.terminal import plain

_PATIENCE_SECONDS = 30


class _Upload:
    def __init__(self, url: str, service: str | None) -> None:
        self.counts = Counter[str]()
        self._client = Client(url, admin=False)
        self._query = {"service": service} if service else {}
        self._batch: list[tuple[str, bytes]] = []
        self._size = 0
        self._has_answered = False

    def add(self, place: str, record: bytes) -> None:
        if len(self._batch) == BATCH_RUNS or self._size + len(record) > BATCH_BYTES:
            self.flush()
        self._batch.append((place, record))
        self._size += len(record)

    def refuse(self, place: str, problem: str) -> None:
        self.counts["refused"] += 1
        print(plain(f"{place}: {problem}"), file=sys.stderr)

    def flush(self) -> None:
        batch, self._batch, self._size = self._batch, [], 0
        if batch:
            self._post(batch)

    def _post(self, batch: list[tuple[str, bytes]]) -> None:
        body = b"\n".join(record for _, record in batch)
        headers = {"content-type": "application/x-ndjson", "idempotency-key": os.urandom(12).hex()}
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while True:
            try:
                verdict = self._client.call(
                    "POST", "/v1/runs", params=self._query, headers=headers, content=body
                )
                break
            except Oversized as error:
                if len(batch) == 1:
                    return self.refuse(batch[0][0], str(error))
                self._post(batch[: len(batch) // 2])
                return self._post(batch[len(batch) // 2 :])
            except Unanswered:
                # Worth waiting for a sidecar that was there; one that never was is a mistake.
                if not self._has_answered or time.monotonic() > deadline:
                    raise
                time.sleep(1)
        self._has_answered = True
        self.counts.update(accepted=verdict["accepted"], duplicates=verdict["duplicates"])
        for rejection in verdict["rejected"]:
            issues = (f"{i['path']}: {i['message']}".lstrip(": ") for i in rejection["issues"])
            self.refuse(batch[rejection["index"]][0], "; ".join(issues))
        return None


def send_files(names: list[str], url: str, service: str | None) -> bool:
    upload = _Upload(url, service)
    try:
        for name in names:
            _send_file(upload, name)
        upload.flush()
    finally:
        if upload.counts or not sys.exception():
            kinds = ("accepted", "duplicates", "refused")
            print(", ".join(f"{upload.counts[kind]} {kind}" for kind in kinds))
    return not upload.counts["refused"]


def _send_file(upload: _Upload, name: str) -> None:
    shown = "<stdin>" if name == "-" else name
    try:
        with _open(name) as binary:
            # Bytes that are not UTF-8 pass through, so that only their own record is refused.
            text = io.TextIOWrapper(binary, "utf-8-sig", "surrogateescape")
            for line, record, problem in read_records(text):
                if problem:
                    upload.refuse(f"{shown}:{line}", problem)
                else:
                    upload.add(f"{shown}:{line}", record.encode(errors="surrogateescape"))
    except OSError as error:
        upload.refuse(shown, f"cannot be read: {error.strerror}")


@contextmanager
def _open(name: str) -> Iterator[BinaryIO]:
    with open(0 if name == "-" else name, "rb", closefd=name != "-") as file:
        if not sys.stderr.isatty() or file.isatty():
            yield file
            return
        from rich.console import Console
        from rich.markup import escape
        from rich.progress import Progress

        with Progress(console=Console(stderr=True), transient=True) as progress:
            size = os.fstat(file.fileno()).st_size
            task = progress.add_task(escape(plain(name)), total=size or None)
            yield progress.wrap_file(file, task_id=task) if size else file
