"""What a row of a tree says about its span, worked out once for the page and the terminal."""

from collections.abc import Iterator
from decimal import Decimal
from typing import Any, Literal

from msgspec import Struct

from runtrace.contract import metadata
from runtrace.contract.model import Cost
from runtrace_sidecar.otlp import mapping

Tone = Literal["plain", "quiet", "info", "warn", "bad"]

_STATUS_TONES: dict[str, Tone] = {
    "failed": "bad",
    "cancelled": "warn",
    "paused": "info",
    "running": "info",
}
_ATTEMPT = metadata.SPANS["tool"]["attempt"].exported_as
_PAUSE_REASON = metadata.ANNOTATIONS["run.paused"]["reason"].exported_as
_SIZES = [
    metadata.ANNOTATIONS[metadata.COMPACTION][key].exported_as
    for key in ("estimatedTokens", "compactedTokens")
]
_MAX_EVENT_FACTS = 3


class Fact(Struct, omit_defaults=True, gc=False):
    tone: Tone
    text: str
    detail: str | None = None


class Event(Struct, gc=False):
    name: str
    time: float
    attributes: dict[str, Any]


def facts(attributes: dict[str, Any], events: list[Event], cost: Cost | None) -> list[Fact]:
    found = []
    status, code = attributes.get(mapping.STATUS, ""), attributes.get(mapping.CODE)
    if status != "completed" or code:
        found.append(Fact(_STATUS_TONES.get(status, "plain"), status, code))
    if (attempt := attributes.get(_ATTEMPT, 1)) > 1:
        found.append(Fact("warn", f"attempt {attempt}"))
    if events:
        found += list(_of_events(events))[:_MAX_EVENT_FACTS]
    inputs, outputs, *_ = map(attributes.get, mapping.CALL_USAGE)
    if tokens := describe_tokens(inputs, outputs):
        found.append(Fact("quiet", ", ".join(tokens)))
    if cost:
        found.append(Fact("quiet", describe_cost(cost.amount or 0, cost.currency or "")))
    return found


def describe_tokens(inputs: int | None, outputs: int | None) -> list[str]:
    counts = {"in": inputs, "out": outputs}
    return [f"{count:,} {way}" for way, count in counts.items() if count is not None]


def describe_cost(amount: float, currency: str) -> str:
    """To the cent or, below 1, to four digits, and never with an exponent."""
    figure = (
        f"{amount:,.2f}".removesuffix(".00") if amount >= 1 else f"{Decimal(f'{amount:.4g}'):f}"
    )
    return f"{figure} {currency}".strip()


def _of_events(events: list[Event]) -> Iterator[Fact]:
    for event in events:
        if event.name == metadata.COMPACTION:
            before, after = map(event.attributes.get, _SIZES)
            known = before is not None and after is not None
            yield Fact("info", f"compacted {before:,} → {after:,} tokens" if known else "compacted")
        elif event.name.endswith("run.paused"):
            reason = event.attributes.get(_PAUSE_REASON)
            yield Fact("info", f"waited for {reason}" if reason else "waited")
