"""Adds up what the accepted runs did. Each run comes here once, after it is on disk."""

import time

from runtrace.contract.metadata import COMPACTION
from runtrace.contract.model import Annotation, Model, RunTrace, Usage
from runtrace_sidecar.metrics.series import Family, Timings
from runtrace_sidecar.translate.mapping import SKILL_TOOL
from runtrace_sidecar.translate.values import as_count

_NO_MODEL = Model()
_RELAY_MARKS = {"workflowStepId", "teamDelegationId"}
_TOO_MANY = 2**63


class Tokens:
    __slots__ = ("cache_read", "cache_write", "input", "output", "reasoning", "unreported")

    def __init__(self) -> None:
        self.input = self.output = self.cache_read = self.cache_write = self.reasoning = 0
        self.unreported = 0

    def add(self, usage: Usage) -> None:
        if (count := usage.input_tokens) and 0 < count < _TOO_MANY:
            self.input += count
        if (count := usage.output_tokens) and 0 < count < _TOO_MANY:
            self.output += count
        if (count := usage.cache_read_tokens) and 0 < count < _TOO_MANY:
            self.cache_read += count
        if (count := usage.cache_write_tokens) and 0 < count < _TOO_MANY:
            self.cache_write += count
        if (count := usage.reasoning_tokens) and 0 < count < _TOO_MANY:
            self.reasoning += count


class Tally:
    def __init__(self) -> None:
        self.runs = Family(Timings)  # service, kind, name
        self.models = Family(Timings)  # service, model
        self.tools = Family(Timings)  # service, tool
        self.tokens = Family(Tokens)  # service, name, model
        self.codes = Family(lambda: [0, 0], fixed=2)  # service, status, kind, name, code
        self.costs = Family(lambda: [0.0])  # service, name, currency
        self.skill_loads = Family(lambda: [0])  # service, name
        self.compactions = Family(lambda: [0, 0, 0])  # service, name: count, saved, removed

    def add(self, service: str, run: RunTrace[int], trace_id: str) -> None:
        name = run.name
        self.runs[service, run.kind, name].observe(
            run.started_at, run.ended_at, run.status, trace_id
        )
        if run.code:
            cell = self.codes[service, run.status, run.kind, name, run.code]
            cell[:] = cell[0] + 1, int(time.time())
        for note in run.annotations or ():
            if note.name == COMPACTION:
                self._add_compaction(service, name, note)
        inputs = outputs = 0
        for span in run.spans or ():
            kind = span.kind
            if kind == "model":
                model = (span.model or _NO_MODEL).model
                timings = self.models[service, model]
                if usage := span.usage:
                    self.tokens[service, name, model].add(usage)
                    inputs += usage.input_tokens or 0
                    outputs += usage.output_tokens or 0
                elif span.status == "completed":
                    self.tokens[service, name, model].unreported += 1
            elif kind == "tool":
                timings = self.tools[service, span.name]
                if span.name == SKILL_TOOL:
                    self.skill_loads[service, name][0] += 1
            else:
                continue
            if span.code != "outlived_run":  # Its other half comes later, and counts then.
                timings.observe(span.started_at, span.ended_at, span.status, trace_id)
            if span.cost:
                self.costs[service, name, span.cost.currency][0] += span.cost.amount or 0
        # A coordinator's roll-up repeats its children's, so only an agent's can add anything.
        total = run.usage
        is_explained = not total or total == Usage(inputs, outputs, total.total_tokens)
        if run.kind == "agent" and (run.cost or not is_explained):
            self._add_remainder(service, run)

    def _add_remainder(self, service: str, run: RunTrace[int]) -> None:
        calls = [span for span in run.spans or () if span.kind in ("model", "tool")]
        if usage := run.usage:
            seen = Tokens()
            for call in calls:
                if call.usage and call.kind == "model":
                    seen.add(call.usage)
            self.tokens[service, run.name, (run.model or _NO_MODEL).model].add(
                Usage(
                    (usage.input_tokens or 0) - seen.input,
                    (usage.output_tokens or 0) - seen.output,
                    None,
                    (usage.cache_read_tokens or 0) - seen.cache_read,
                    (usage.cache_write_tokens or 0) - seen.cache_write,
                    (usage.reasoning_tokens or 0) - seen.reasoning,
                )
            )
        if cost := run.cost:
            spent = sum(
                c.cost.amount or 0 for c in calls if c.cost and c.cost.currency == cost.currency
            )
            self.costs[service, run.name, cost.currency][0] += max(0, (cost.amount or 0) - spent)

    def _add_compaction(self, service: str, name: str, note: Annotation[int]) -> None:
        sizes = note.attributes or {}
        if not _RELAY_MARKS.isdisjoint(sizes):
            return
        cell = self.compactions[service, name]
        cell[0] += 1
        before, after, removed = (
            as_count(sizes.get(key))
            for key in ("estimatedTokens", "compactedTokens", "removedMessages")
        )
        if before is not None and after is not None:
            cell[1] += max(0, before - after)
        cell[2] += removed or 0
