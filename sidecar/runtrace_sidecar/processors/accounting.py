"""Adds up what segments did, by the labels that the metrics have."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable
from itertools import accumulate
from typing import Any, Generic, Self, TypeVar

from msgspec import Struct

from runtrace.contract.metadata import COMPACTION
from runtrace.contract.model import Annotation, Cost, Usage
from runtrace_sidecar.processors import spending
from runtrace_sidecar.processors.spending import Tokens
from runtrace_sidecar.spans import Segment, TypedSpan

SKILL_TOOL = "fevex__load_skill"
# Seconds, from a cached tool call to a workflow that waits a day for approval.
BUCKETS = (0.01, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 3600, 86400)
_BUCKETS_NS = [round(bound * 1e9) for bound in BUCKETS]
_RELAY_MARKS = {"workflowStepId", "teamDelegationId"}

Labels = tuple[str | None, ...]
Folding = Callable[[str], Callable[[Labels], Labels]]
Cell = TypeVar("Cell")


class Exemplar(Struct, gc=False, array_like=True):
    trace_id: str
    duration: int
    ended_at: int


class Timings(Struct, gc=False, array_like=True):
    """A histogram of durations, with a count by status and an exemplar in each bucket."""

    buckets: dict[int, int] = {}
    statuses: dict[str, int] = {}
    exemplars: dict[int, Exemplar] = {}
    total_ns: int = 0

    def observe(self, span: TypedSpan, trace_id: str) -> None:
        duration = span.ended_at - span.started_at
        bucket = bisect_left(_BUCKETS_NS, duration)
        if bucket in self.buckets:
            self.buckets[bucket] += 1
        else:
            self.buckets[bucket] = 1
            self.exemplars[bucket] = Exemplar(trace_id, duration, span.ended_at)
        self.statuses[span.status] = self.statuses.get(span.status, 0) + 1
        self.total_ns += duration

    def merge(self, other: Self) -> None:
        for bucket, count in other.buckets.items():
            self.buckets[bucket] = self.buckets.get(bucket, 0) + count
        for status, count in other.statuses.items():
            self.statuses[status] = self.statuses.get(status, 0) + count
        self.exemplars.update(other.exemplars)
        self.total_ns += other.total_ns

    def cumulative_counts(self) -> list[int]:
        """For each bound, and then for all."""
        return list(accumulate(self.buckets.get(index, 0) for index in range(len(BUCKETS) + 1)))


class ModelUse(Tokens):
    calls_without_usage: int = 0

    def merge(self, other: Self) -> None:
        self.add(other.as_usage())
        self.calls_without_usage += other.calls_without_usage


class Sum(Struct, gc=False, array_like=True):
    value: float = 0

    def merge(self, other: Self) -> None:
        self.value += other.value


class Compactions(Struct, gc=False, array_like=True):
    count: int = 0
    saved_tokens: int = 0
    removed_messages: int = 0

    def merge(self, other: Self) -> None:
        self.count += other.count
        self.saved_tokens += other.saved_tokens
        self.removed_messages += other.removed_messages


def _is_just(roll_up: Usage, inputs: int, outputs: int) -> bool:
    """The usual case, in which a roll-up has no remainder to work out."""
    return roll_up == Usage(inputs, outputs, roll_up.total_tokens)


class Sums(dict[Labels, Cell], Generic[Cell]):
    """Maps labels as they come to their cell. Those that fold to the same labels share one."""

    def __init__(self, new_cell: Callable[[], Cell], fold: Callable[[Labels], Labels]) -> None:
        self.by_folded_labels = defaultdict[Labels, Cell](new_cell)
        self._fold = fold

    def __missing__(self, labels: Labels) -> Cell:
        cell = self[labels] = self.by_folded_labels[self._fold(labels)]
        return cell


class Tally:
    """The sums over some segments of one service. metrics/totals.py names each family's labels."""

    def __init__(self, service: str, folding: Folding = lambda family: tuple) -> None:
        """`folding` gives, by a family's name, what its labels will become in the metrics."""
        self.service = service
        self.runs = Sums(Timings, folding("runs"))
        self.models = Sums(Timings, folding("models"))
        self.tools = Sums(Timings, folding("tools"))
        self.tokens = Sums(ModelUse, folding("tokens"))
        self.codes = Sums(Sum, folding("codes"))
        self.costs = Sums(Sum, folding("costs"))
        self.skill_loads = Sums(Sum, folding("skill_loads"))
        self.compactions = Sums(Compactions, folding("compactions"))

    def families(self) -> dict[str, dict[Labels, Any]]:
        named = vars(self).items()
        return {name: sums.by_folded_labels for name, sums in named if isinstance(sums, Sums)}

    def add(self, segment: Segment) -> None:
        run = segment.run
        own, name, trace_id = run.span, run.span.name, run.trace_id.hex()
        inputs = outputs = 0
        for span in segment.spans:
            kind = span.kind
            if span.cost:
                self._add_cost(name, spending.counted_cost(span))
            if usage := span.usage and spending.counted_usage(span):
                self.tokens[name, span.name if kind == "model" else run.model].add(usage)
                inputs += usage.input_tokens or 0
                outputs += usage.output_tokens or 0
            if span.addendum:
                if kind == own.kind:
                    self._add_compactions(name, span.annotations)
            elif span.code == "outlived_run" and not segment.part:
                continue  # Its other half comes as a `continuation` run, and counts then.
            elif kind == "model":
                self.models[span.name,].observe(span, trace_id)
                if not span.usage and span.status == "completed":
                    self.tokens[name, span.name].calls_without_usage += 1
            elif kind == "tool":
                self.tools[span.name,].observe(span, trace_id)
                if span.name == SKILL_TOOL:
                    self.skill_loads[name,].value += 1
        if segment.ends_run:
            self.runs[own.kind, name].observe(own, trace_id)
            if own.code:
                self.codes[own.status, own.kind, name, own.code].value += 1
            if own.annotations:
                self._add_compactions(name, own.annotations)
            if own.cost or (own.usage and not _is_just(own.usage, inputs, outputs)):
                usage, cost = spending.remainder(own, segment.spans, segment.part)
                if usage:
                    self.tokens[name, run.model].add(usage)
                self._add_cost(name, cost)

    def _add_cost(self, name: str | None, cost: Cost | None) -> None:
        if cost:
            self.costs[name, cost.currency].value += cost.amount or 0

    def _add_compactions(self, name: str | None, notes: list[Annotation[int]] | None) -> None:
        for note in notes or ():
            sizes = note.attributes or {}
            # A coordinator relays its children's compactions, which have been counted.
            if note.name != COMPACTION or not _RELAY_MARKS.isdisjoint(sizes):
                continue
            cell = self.compactions[name,]
            cell.count += 1
            if "estimatedTokens" in sizes and "compactedTokens" in sizes:
                cell.saved_tokens += max(0, sizes["estimatedTokens"] - sizes["compactedTokens"])
            cell.removed_messages += max(0, sizes.get("removedMessages", 0))
