"""Joins the recorder to the queue, for one process: open runs, run ids, forks and the exit."""

import os
import traceback
from collections.abc import Callable
from contextlib import suppress
from itertools import count

from runtrace.contract.refusals import BadRecord
from runtrace.export import lifecycle
from runtrace.export.queue import ExportQueue, Failure, Limits
from runtrace.export.transport import Connection, Target
from runtrace.recorder.encode import encode_run
from runtrace.recorder.lineage import Labels, Place
from runtrace.recorder.spans import Run

MAX_OPEN_RUNS = 100_000
_EXIT_PATIENCE_SECONDS = 2
_EXIT_ROUNDS = 5


class Hub:
    def __init__(
        self, target: Target, limits: Limits, service: str, content: frozenset[str], enabled: bool
    ) -> None:
        self.content = content
        self.enabled = enabled
        self._new_queue: Callable[[], ExportQueue] = lambda: ExportQueue(
            limits, service, lambda: Connection(target), lambda: len(self._open)
        )
        self._begin()
        if enabled:
            lifecycle.members.append(self)
            self._start_workers()

    def _begin(self) -> None:
        self.queue = self._new_queue()
        self._open: dict[int, Run] = {}
        # Ids that rise keep the sidecar's index cheap, and need no call for randomness each.
        self._id_prefix = os.urandom(10).hex()
        self._run_numbers = count(1)
        self._in_use = False

    def _start_workers(self) -> None:
        try:
            self.queue.start()
        except RuntimeError as error:  # No thread can be started.
            self.fault(error)

    def _first_use(self) -> None:
        self._in_use = True
        if self.enabled:
            self._start_workers()
            lifecycle.watch_worker_exit()

    def start(
        self,
        name: str,
        kind: str,
        parent: Place | None,
        continued: str = "",
        labels: Labels | None = None,
        run_id: str = "",
    ) -> Run:
        if not self._in_use:
            self._first_use()
        run_id = run_id or f"{self._id_prefix}-{next(self._run_numbers):08x}"
        labels = labels or (parent.labels if parent else Labels())
        run = Run(self, run_id, name, kind, parent, continued, labels)
        if self.enabled:
            self._open[id(run)] = run
            if len(self._open) > MAX_OPEN_RUNS:
                with suppress(RuntimeError, StopIteration):  # Another thread got there first.
                    next(iter(self._open.values())).end("cancelled", "abandoned")
        return run

    def finish(self, run: Run) -> None:
        if not self.enabled:
            return run._spans.clear()
        if not self._open.pop(id(run), None):
            return None  # Another thread is ending it, or it is the parent process's.
        try:
            encoded = encode_run(run)
        except Exception as error:
            return self.queue.lose(Failure(run.run_id, "failed", "invalid", _describe(error)))
        return self.queue.put(run.run_id, encoded)

    def export(self, trace: object) -> None:
        if not self.enabled:
            return
        if not self._in_use:
            self._first_use()
        try:
            from runtrace.export.finished import encode_finished

            self.queue.put(*encode_finished(trace, self.content))
        except BadRecord as bad:
            self.queue.lose(Failure(bad.run_id, "failed", bad.reason, str(bad)))
        except Exception as error:
            self.queue.lose(Failure("", "failed", "invalid", _describe(error)))

    def fault(self, error: Exception) -> None:
        self.queue.fault(_describe(error))

    def shutdown(self, timeout: float | None) -> bool:
        self._abandon_open_runs()
        delivered = self.queue.flush(timeout)
        self.queue.close()
        with suppress(ValueError):
            lifecycle.members.remove(self)
        return delivered

    def _abandon_open_runs(self) -> None:
        for run in reversed(list(self._open.values())):
            run.end("cancelled", "abandoned")

    def at_exit(self) -> None:
        """Drain for as long as runs get through, within a bound."""
        self._abandon_open_runs()
        for _ in range(_EXIT_ROUNDS):
            exported = self.queue.stats().exported
            if self.queue.wait(_EXIT_PATIENCE_SECONDS) or self.queue.stats().exported == exported:
                break
        self.shutdown(0)

    def after_fork_in_child(self) -> None:
        # The parent sends what was queued or open. Here those runs count as ended, so work that
        # the child does inside them is sent as a continuation.
        for run in self._open.values():
            run._ended_at = run._started_at
        for link in self.queue.links:
            link.close()
        self._begin()


def _describe(error: Exception) -> str:
    """Its class and place. Its message might hold content."""
    frames = list(traceback.walk_tb(error.__traceback__))
    where = f" at {frames[-1][0].f_code.co_filename}:{frames[-1][1]}" if frames else ""
    return type(error).__name__ + where
