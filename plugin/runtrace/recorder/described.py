"""What a host says of a run or a span: its usage, cost, attributes, annotations and content.

Invariants:
- Once a span has ended, the encoder may read it on any thread, so it changes only under the lock.
- Once it has been sent, what is said of it goes into an addendum, with only the increase.
"""

import functools
from collections.abc import Callable, Sequence
from time import time_ns
from typing import TYPE_CHECKING, Concatenate, ParamSpec, TypeVar

from runtrace.contract.masking import masked
from runtrace.contract.metadata import COMPACTION
from runtrace.contract.model import Annotation, Content, Cost, Usage
from runtrace.recorder import totals
from runtrace.recorder.context import Scope
from runtrace.recorder.host_safety import locked
from runtrace.recorder.notes import Notes
from runtrace.recorder.values import admitted, bounded, text

if TYPE_CHECKING:
    from runtrace.recorder.spans import Run, Span

P = ParamSpec("P")
D = TypeVar("D", bound="Described")

PART_BYTES = 512 * 1024
"""When a run's spans hold this much, those that have ended go at once."""


def contained(method: Callable[Concatenate[D, P], None]) -> Callable[Concatenate[D, P], None]:
    @functools.wraps(method)
    def safe(span: D, /, *args: P.args, **kwargs: P.kwargs) -> None:
        try:
            method(span, *args, **kwargs)
        except Exception as error:
            span._run._sink.fault(error)

    return safe


class Described(Scope):
    _run: "Run"
    _kind: str
    _started_at: int
    # Defaults live on the class, so that a span pays only for the fields that it uses.
    _ended_at = 0
    _cut_at = 0
    """When its run ended, if that was first."""
    _first_chunk = 0.0
    _usage: Usage | None = None
    _cost: Cost | None = None
    _notes: Notes | None = None
    _facts: dict[str, object] | None = None
    """Metadata of a model call. Every call has some, so it skips the work that notes take."""

    @property
    def _is_sent(self) -> bool:
        raise NotImplementedError

    @property
    def is_exported(self) -> bool:
        """False if the plugin is turned off."""
        return self._run._sink.enabled

    def wants(self, kind: str) -> bool:
        """Whether the plugin allows this kind of content. Ask before you build any."""
        return kind in self._run._sink.content

    def response(
        self,
        *,
        model: str | None = None,
        id: str | None = None,
        finish_reasons: Sequence[str] | None = None,
    ) -> None:
        """Describe a model's answer. `model` is the one that answered."""
        self.facts({"responseModel": model, "responseId": id, "finishReasons": finish_reasons})

    def facts(self, metadata: dict[str, object]) -> None:
        """A cheaper `set`, only for keys that contract/metadata.py lists. It keeps the dict."""
        if self._ended_at or self._cut_at:
            self.set(**metadata)
        else:
            self._facts = self._facts | metadata if self._facts else metadata

    def usage(
        self,
        *,
        input_tokens: int | None = None,
        output_tokens: int | None = None,
        cache_read_tokens: int | None = None,
        cache_write_tokens: int | None = None,
        reasoning_tokens: int | None = None,
    ) -> None:
        """Input includes cache reads and writes, and output includes reasoning.

        Leave out what was not reported. A later call replaces an earlier one.
        """
        usage = Usage(
            input_tokens=input_tokens,
            output_tokens=output_tokens,
            cache_read_tokens=cache_read_tokens,
            cache_write_tokens=cache_write_tokens,
            reasoning_tokens=reasoning_tokens,
        )
        if self._ended_at or self._cut_at:
            self._spend_late(usage, None)
        else:
            self._usage = usage
            self._run._has_changed = True

    @contained
    def cost(self, amount: float, currency: str = "USD") -> None:
        """A later call replaces an earlier one."""
        cost = Cost(float(amount), text(currency))
        if self._ended_at or self._cut_at:
            self._spend_late(None, cost)
        else:
            self._cost = cost
            self._run._has_changed = True

    def first_chunk(self) -> None:
        """Note that a streamed model call has begun to answer. Only the first call counts."""
        self._first_chunk = self._first_chunk or max(time_ns() - self._started_at, 1) / 1e9

    @contained
    def set(self, /, **attributes: object) -> None:
        """Add attributes. Only known metadata and what the sidecar allows is exported."""
        sink = self._run._sink
        if passed := admitted(attributes, sink.content, sink.redact):
            self._note(Notes(passed))

    @contained
    def annotate(self, name: str, /, **attributes: object) -> None:
        """Note something that happened just now. It becomes a span event."""
        name = text(name)
        passed = admitted(attributes, self._run._sink.content, self._run._sink.redact, name)
        self._note(Notes(annotations=[Annotation(name, time_ns(), passed)]))

    @contained
    def content(self, kind: str, value: object) -> None:
        """Attach a prompt or an output. It is not even read unless the plugin allows the kind."""
        sink = self._run._sink
        if kind in sink.content:
            self._note(Notes(content=[Content(text(kind), masked(bounded(value), sink.redact))]))

    def compacted(
        self,
        *,
        tokens_before: int | None = None,
        tokens_after: int | None = None,
        removed_messages: int | None = None,
    ) -> None:
        """Note that the run's context was compacted. Leave out the sizes that you do not know."""
        self._run.annotate(
            COMPACTION,
            estimatedTokens=tokens_before,
            compactedTokens=tokens_after,
            removedMessages=removed_messages,
        )

    def approval(self, tool: str, decision: str, *, call_id: str | None = None) -> None:
        """Note what was decided about a tool call, such as "approved" or "rejected"."""
        self.annotate("approval.resolved", toolName=tool, decision=decision, toolCallId=call_id)

    def _note(self, said: Notes) -> None:
        run = self._run
        known = run._sink.known_policy
        with locked():
            target = self._addendum() if self._is_sent else self
            notes = target._notes = target._notes or Notes(screened_by=known.policy)
            run._piled_bytes += notes.add(said, known, target._gate_kind())
            run._has_changed = True
        if target is not self:
            self._send_addendum()
        elif run._piled_bytes > PART_BYTES:
            run._sink.send(run)

    def _gate_kind(self) -> str | None:
        """The kind of span whose metadata it has, or None for a run's."""
        return self._kind if type(self._kind) is str else text(self._kind)

    @contained
    def _spend_late(self, usage: Usage | None, cost: Cost | None) -> None:
        with locked():
            if not self._is_sent:
                self._usage, self._cost = usage or self._usage, cost or self._cost
                return
            more_usage = totals.usage_beyond(usage, self._counted_usage())
            more_cost = totals.cost_beyond(cost, self._counted_costs())
            if not (more_usage or more_cost):
                return
            addendum = self._addendum(more_cost.currency if more_cost else None)
            if more_usage:
                self._usage = totals.total_usage([self._usage, more_usage])
                addendum._usage = totals.total_usage([addendum._usage, more_usage])
            if more_cost:
                self._cost = cost
                [addendum._cost] = totals.total_costs([addendum._cost, more_cost])
        self._send_addendum()

    def _counted_usage(self) -> Usage | None:
        return self._usage

    def _counted_costs(self) -> list[Cost | None]:
        return [self._cost]

    def _addendum(self, currency: str | None = None) -> "Span":
        """The one that waits to be sent, if it can take a cost in this currency, or a new one."""
        raise NotImplementedError

    def _send_addendum(self) -> None:
        """More may follow while it or its run is open, so then the addendum waits a little."""
        run = self._run
        if run._ended_at and self._ended_at:
            run._sink.send(run)
        else:
            run._sink.follow(run)
