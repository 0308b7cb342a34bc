"""Labelled cells with a cap on their number. One thread writes; any thread may copy them."""

from bisect import bisect_left
from collections.abc import Callable
from typing import Generic, TypeVar

from runtrace.contract.labels import MAX_LABEL_CHARS, OVERFLOW, label

Cell = TypeVar("Cell")
Labels = tuple[str | None, ...]

MAX_SERIES = 150
_MAX_ALIASES = 16_384
# Seconds, from a cached tool call to a workflow that waits a day for approval.
BUCKETS = (0.01, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 3600, 86400)
_BUCKETS_NS = [round(bound * 1e9) for bound in BUCKETS]


class Family(dict[Labels, Cell], Generic[Cell]):
    """Maps labels as they come to their cell. The first `fixed` labels are already bounded.

    Past the cap, the other labels become the overflow value, so that totals stay right.
    """

    def __init__(self, new_cell: Callable[[], Cell], fixed: int = 1) -> None:
        self.cells: dict[tuple[str, ...], Cell] = {}
        self._new_cell = new_cell
        self._fixed = fixed

    def __missing__(self, given: Labels) -> Cell:
        cells, labels = self.cells, tuple(map(label, given))
        if len(cells) >= MAX_SERIES and labels not in cells:
            labels = labels[: self._fixed] + (OVERFLOW,) * (len(labels) - self._fixed)
        cell = cells.get(labels) or cells.setdefault(labels, self._new_cell())
        if len(self) >= _MAX_ALIASES:
            self.clear()
        if sum(map(len, filter(None, given))) <= 2 * MAX_LABEL_CHARS:
            self[given] = cell
        return cell


class Timings:
    """A histogram of durations, with a count per status and the latest exemplar per bucket."""

    __slots__ = ("buckets", "exemplars", "statuses", "total_ns")

    def __init__(self) -> None:
        self.buckets = [0] * (len(BUCKETS) + 1)
        self.exemplars: list[tuple[str, int, int] | None] = [None] * len(self.buckets)
        self.statuses = dict.fromkeys(("completed", "failed", "cancelled", "paused"), 0)
        self.total_ns = 0

    def observe(self, start: int, end: int, status: str, trace_id: str) -> None:
        duration = end - start
        bucket = bisect_left(_BUCKETS_NS, duration)
        self.buckets[bucket] += 1
        self.exemplars[bucket] = (trace_id, duration, end)
        self.statuses[status] += 1
        self.total_ns += duration
