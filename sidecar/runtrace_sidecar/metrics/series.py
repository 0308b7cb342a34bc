"""A metric's series, with a cap on their number.

At the cap, the series that has been idle longest makes way, if it has been idle long enough for
Prometheus to have seen its last value. Otherwise the newcomer adds to an overflow series, so that
sums stay right.
"""

import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Generic, Protocol, Self, TypeVar

from msgspec import Struct

from runtrace.contract.labels import IDLE_SECONDS, OVERFLOW, label
from runtrace_sidecar.processors.accounting import Labels

Values = tuple[str, ...]
"""Of a series' labels. The first is the service."""


class Mergeable(Protocol):
    def merge(self, other: Self) -> None: ...


Cell = TypeVar("Cell", bound=Mergeable)


class Series(Struct, Generic[Cell], array_like=True, gc=False):
    cell: Cell
    updated_at: float


def all_overflow(values: Values) -> Values:
    return (values[0], *[OVERFLOW] * (len(values) - 1))


class Family(Generic[Cell]):
    def __init__(
        self,
        cell_type: type[Cell],
        labels: str,
        cap: int,
        overflow: Callable[[Values], Values] = all_overflow,
    ) -> None:
        self.cell_type = cell_type
        self.labels = labels
        self._cap = cap
        self._overflow = overflow
        self._series = OrderedDict[Values, Series[Cell]]()  # The idlest comes first.
        self._lock = threading.Lock()

    def series(self) -> dict[Values, Series[Cell]]:
        with self._lock:
            return dict(self._series)

    def cells(self) -> dict[Values, Cell]:
        return {values: each.cell for values, each in self.series().items()}

    def restore(self, series: Iterable[tuple[Values, Series[Cell]]]) -> None:
        self._series = OrderedDict(series)

    def folder(self, service: str, now: float) -> Callable[[Labels], Labels]:
        """Labels that will overflow are added up at once, so that thousands of them stay cheap."""
        kept, overflow = self._series, self._overflow
        if len(kept) < self._cap or self._has_an_idle_one(now):
            return tuple

        def fold(labels: Labels) -> Labels:
            values = (service, *map(label, labels))
            return labels if values in kept else overflow(values)[1:]

        return fold

    def merge(self, service: str, sums: Iterable[tuple[Labels, Cell]], at: float) -> None:
        """Takes the cells over."""
        with self._lock:
            kept = self._series
            has_room = True
            for labels, cell in sums:
                values = (service, *map(label, labels))
                if values not in kept and not (has_room := has_room and self._make_room(at)):
                    values = self._overflow(values)
                if found := kept.get(values):
                    found.cell.merge(cell)
                    found.updated_at = at
                    kept.move_to_end(values)
                else:
                    kept[values] = Series(cell, at)

    def _make_room(self, now: float) -> bool:
        kept = self._series
        if len(kept) < self._cap:
            return True
        if is_idle := self._has_an_idle_one(now):
            kept.popitem(last=False)
        return is_idle

    def _has_an_idle_one(self, now: float) -> bool:
        return now - next(iter(self._series.values())).updated_at > IDLE_SECONDS
