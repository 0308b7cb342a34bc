"""Which tokens and costs count. Metrics and views both add up by these rules, so they agree.

- A model call's tokens count, and so does the cost of any span inside a run.
- A run's own usage and cost are roll-ups. An agent's count only beyond what its spans report.
  A coordinator's repeat its children's, and never count.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import astuple

from runtrace.contract.model import Cost, Part, Usage
from runtrace_sidecar.spans import TypedSpan

RUN_KINDS = ("agent", "workflow", "team", "request")


class Tokens(Struct, gc=False, array_like=True):
    input: int = 0
    output: int = 0
    cache_read: int = 0
    cache_write: int = 0
    reasoning: int = 0

    def add(self, usage: Usage) -> None:
        self.input += usage.input_tokens or 0
        self.output += usage.output_tokens or 0
        if usage.cache_read_tokens:
            self.cache_read += usage.cache_read_tokens
        if usage.cache_write_tokens:
            self.cache_write += usage.cache_write_tokens
        if usage.reasoning_tokens:
            self.reasoning += usage.reasoning_tokens

    def as_usage(self) -> Usage:
        return Usage(
            self.input, self.output, None, self.cache_read, self.cache_write, self.reasoning
        )


class Spent(NamedTuple):
    usage: Usage | None = None
    cost: Cost | None = None


class Spending:
    def __init__(self) -> None:
        self.tokens = Tokens()
        self.costs = defaultdict[str, float](float)
        """By currency."""

    def add(self, usage: Usage | None, cost: Cost | None) -> None:
        if usage:
            self.tokens.add(usage)
        if cost:
            self.costs[cost.currency or ""] += cost.amount or 0

    def add_spans(self, spans: Iterable[TypedSpan]) -> None:
        for span in spans:
            if span.usage or span.cost:
                self.add(counted_usage(span), span.cost and counted_cost(span))


def counted_usage(span: TypedSpan) -> Usage | None:
    return span.usage if span.kind == "model" or (span.addendum and span.kind == "agent") else None


def counted_cost(span: TypedSpan) -> Cost | None:
    is_roll_up = span.addendum and span.kind != "agent" and span.kind in RUN_KINDS
    return None if is_roll_up else span.cost


def remainder(own: TypedSpan, spans: Iterable[TypedSpan], part: Part | None = None) -> Spent:
    """What the roll-up of a run that has ended adds to the spans of all its parts."""
    if own.kind != "agent" or not (own.usage or own.cost):
        return Spent()
    explained = Spending()
    explained.add_spans(spans)
    if part:
        explained.add(part.earlier_usage, None)
        for earlier in part.earlier_costs:
            explained.add(None, earlier)
    cost = own.cost and Cost(explained.costs[own.cost.currency or ""], own.cost.currency)
    return beyond(Spent(own.usage, own.cost), Spent(explained.tokens.as_usage(), cost))


def beyond(total: Spent, counted: Spent) -> Spent:
    """How much `total` exceeds what has been counted. What does not exceed it is absent."""
    usage, cost = total
    if usage and counted.usage:
        pairs = zip(astuple(usage), astuple(counted.usage), strict=True)
        usage = Usage(
            *[new - (old or 0) if new and new > (old or 0) else None for new, old in pairs]
        )
        usage.total_tokens = None
    if cost and counted.cost and cost.currency == counted.cost.currency:
        rise = (cost.amount or 0) - (counted.cost.amount or 0)
        cost = Cost(rise, cost.currency) if rise > 0 else None
    return Spent(usage if usage != Usage() else None, cost)
