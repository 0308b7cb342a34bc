"""The totals of all that runs did, which survive a restart.

Invariant: a tally is stored in the commit that stores its runs, and merged only after it. So the
totals never fall, and replaying the journal's log gives them again.
"""

import re
from collections.abc import Iterable
from typing import Any

import msgspec
from msgspec import Struct

from runtrace.contract.labels import OVERFLOW
from runtrace_sidecar.metrics.series import Family, Series, Values
from runtrace_sidecar.processors.accounting import (
    Compactions,
    Labels,
    ModelUse,
    Sum,
    Tally,
    Timings,
)

CONTEXT_CODE = "CONTEXT_BUDGET_EXCEEDED"
_CONTEXT_CODES = re.compile(rf"{CONTEXT_CODE}|.*Context(Window|Overflow).*")


class Increment(Struct):
    service: str
    at: float
    sums: dict[str, Any]
    """By family, a list of labels and cells."""

    @classmethod
    def of(cls, tally: Tally, at: float) -> "Increment":
        sums = {name: list(cells.items()) for name, cells in tally.families().items() if cells}
        return cls(tally.service, at, sums)


class _Stored(Struct, omit_defaults=True):
    snapshot: dict[str, Any] = {}
    increments: list[Increment] = []


def _code_overflow(values: Values) -> Values:
    """The code that has an alert keeps a series, however many others there are."""
    service, status, _, _, code = values
    kept = CONTEXT_CODE if _CONTEXT_CODES.fullmatch(code) else OVERFLOW
    return service, status, OVERFLOW, OVERFLOW, kept


class Totals:
    def __init__(self, stored: Iterable[bytes]) -> None:
        # The caps fit 500 agents on 10 models. Each histogram is some 20 lines of a scrape.
        self.runs = Family(Timings, "service kind name", 750)
        self.models = Family(Timings, "service model", 200)
        self.tools = Family(Timings, "service tool", 500)
        self.tokens = Family(ModelUse, "service name model", 6000)
        self.codes = Family(Sum, "service status kind name code", 3000, _code_overflow)
        self.costs = Family(Sum, "service name currency", 1000)
        self.skill_loads = Family(Sum, "service name", 1000)
        self.compactions = Family(Compactions, "service name", 1000)
        self._families: dict[str, Family[Any]] = {
            name: family for name, family in vars(self).items() if isinstance(family, Family)
        }
        for each in stored:
            self._replay(msgspec.json.decode(each, type=_Stored))

    def new_tally(self, service: str, now: float) -> Tally:
        return Tally(service, lambda family: self._families[family].folder(service, now))

    def merge(self, increment: Increment) -> None:
        for name, sums in increment.sums.items():
            self._families[name].merge(increment.service, sums, increment.at)

    def encode_snapshot(self) -> bytes:
        series = {name: list(family.series().items()) for name, family in self._families.items()}
        return msgspec.json.encode(_Stored(snapshot=series))

    def _replay(self, stored: _Stored) -> None:
        for name, series in stored.snapshot.items():
            family = self._families[name]
            cell: Any = family.cell_type
            family.restore(
                msgspec.convert(series, list[tuple[Values, Series[cell]]], str_keys=True)
            )
        for increment in stored.increments:
            for name, sums in increment.sums.items():
                family = self._families[name]
                cell = family.cell_type
                typed = msgspec.convert(sums, list[tuple[Labels, cell]], str_keys=True)
                family.merge(increment.service, typed, increment.at)


def encode_increments(increments: list[Increment]) -> bytes:
    return msgspec.json.encode(_Stored(increments=increments))
