"""What the ledger counts, and how to read it."""

from collections.abc import Iterator, Mapping
from typing import Literal, NamedTuple, Self

import msgspec
from msgspec import Struct

from runtrace.contract.refusals import LossKind
from runtrace_sidecar.journal.schema import State

Flow = Literal["received", "duplicates", "deferred", "exported", "retried"]


class Amount(Struct, frozen=True, gc=False):
    runs: int = 0
    spans: int = 0
    size: int = 0
    """Bytes on disk."""

    def __add__(self, other: Self) -> "Amount":
        return Amount(self.runs + other.runs, self.spans + other.spans, self.size + other.size)

    def __neg__(self) -> "Amount":
        return Amount(-self.runs, -self.spans, -self.size)


class Key(Struct, frozen=True, omit_defaults=True, gc=False):
    """Names one number of the ledger."""

    name: str
    unit: Literal["runs", "spans", "bytes", ""] = ""
    service: str = ""
    state: str = ""
    loss: LossKind | None = None
    source: str = ""

    def as_text(self) -> str:
        return msgspec.json.encode(self).decode()

    @classmethod
    def from_text(cls, text: str) -> Self:
        return msgspec.json.decode(text, type=cls)


class Losses(NamedTuple):
    """All of one kind, in one service."""

    kind: LossKind
    service: str
    amount: Amount
    last_at: float


class Counters:
    """The ledger at one moment."""

    def __init__(self, values: Mapping[Key, float]) -> None:
        self.values = values

    def _count(self, key: Key) -> int:
        return int(self.values.get(key, 0))

    def flow(self, name: Flow) -> Amount:
        return Amount(self._count(Key(name, "runs")), self._count(Key(name, "spans")))

    def held(self, state: State) -> Amount:
        return Amount(
            self._count(Key("held", "runs", state=state)),
            self._count(Key("held", "spans", state=state)),
            self._count(Key("held", "bytes", state=state)),
        )

    def named(self, name: str, service: str = "") -> int:
        return self._count(Key(name, service=service))

    def services(self) -> list[str]:
        return list(dict.fromkeys(key.service for key in self.values if key.service))

    def lost(self, kind: LossKind, service: str) -> Losses:
        amount = Amount(
            self._count(Key("lost", "runs", service, loss=kind)),
            self._count(Key("lost", "spans", service, loss=kind)),
        )
        last_at = self.values.get(Key("last_loss", service=service, loss=kind), 0)
        return Losses(kind, service, amount, last_at)

    def losses(self) -> Iterator[Losses]:
        """Those that have happened."""
        for key in self.values:
            if key.name == "last_loss" and key.loss:
                yield self.lost(key.loss, key.service)
