"""The one internal model of a run. Its field names, in camelCase, are the JSON form.

`Time` is `datetime` only while JSON is being decoded; everywhere else it is Unix nanoseconds.
What is still running has its start, or the time of sending, as its end.
"""

from typing import Annotated, Any, Generic, Literal, TypeVar

from msgspec import Meta, Struct, field

Time = TypeVar("Time")
Id = Annotated[str, Meta(min_length=1)]
MAX_COUNT = 2**53
Count = Annotated[int, Meta(ge=0, le=MAX_COUNT)]
Status = Literal["completed", "failed", "cancelled", "paused", "running"]
Attributes = dict[str, Any]


class JsonForm(Struct, rename="camel", omit_defaults=True, gc=False):
    """These hold no cycles, so the garbage collector need not track them."""


class Usage(JsonForm):
    input_tokens: int | None = None
    output_tokens: int | None = None
    total_tokens: int | None = None
    cache_read_tokens: int | None = None
    cache_write_tokens: int | None = None
    reasoning_tokens: int | None = None


class Cost(JsonForm):
    amount: float | None = None
    currency: str | None = None


class Model(JsonForm):
    model: str | None = None
    provider: str | None = None


class Content(JsonForm):
    kind: str
    value: Any = None


class Link(JsonForm):
    relation: str | None = None
    traceparent: str | None = None
    run_id: str | None = None
    root_run_id: str | None = None


class Annotation(JsonForm, Generic[Time]):
    name: str
    timestamp: Time
    attributes: Attributes | None = None
    withheld: Count = 0


class SpanRecord(JsonForm, Generic[Time]):
    id: Id
    started_at: Time
    ended_at: Time
    status: Status
    parent_id: str | None = None
    kind: str | None = None
    name: str | None = None
    code: str | None = None
    model: Model | None = None
    usage: Usage | None = None
    attributes: Attributes | None = None
    annotations: list[Annotation[Time]] | None = None
    content: list[Content] | None = None
    cost: Cost | None = None
    withheld: Count = 0
    addendum: bool = False
    keeps_id: bool = False


class Part(JsonForm):
    """See `Part` in the .proto."""

    number: Annotated[int, Meta(ge=1, le=2**63 - 1)]
    instance: str = ""
    late: bool = False
    notice: bool = False
    earlier_usage: Usage | None = None
    earlier_costs: list[Cost] = []


class RunTrace(JsonForm, Generic[Time]):
    run_id: Id
    name: str = field(name="agentName")
    started_at: Time
    ended_at: Time
    status: Status
    kind: str | None = None
    code: str | None = None
    spans: list[SpanRecord[Time]] | None = None
    parent_run_id: str | None = None
    parent_span_id: str | None = None
    root_run_id: str | None = None
    traceparent: str | None = None
    session_id: str | None = None
    user_id: str | None = None
    model: Model | None = None
    usage: Usage | None = None
    attributes: Attributes | None = None
    annotations: list[Annotation[Time]] | None = None
    content: list[Content] | None = None
    cost: Cost | None = None
    links: list[Link] | None = None
    tags: dict[str, str | int | float | bool | None] | None = None
    model_registry_name: str | None = None
    withheld: Count = 0
    part: Part | None = None
    service_version: str | None = None
    environment: str | None = None

    @property
    def ends_run(self) -> bool:
        """Whether it is a whole run or an ending, and so counts as a run."""
        part = self.part
        return not part or not (part.late or part.notice or self.status == "running")


class Loss(JsonForm):
    outcome: str
    stage: str
    reason: str
    count: Count
    spans: Count = 0


class Compactions(JsonForm):
    count: Count = 0
    saved_tokens: Count = 0
    removed_messages: Count = 0


class Report(JsonForm):
    """A plugin's own state; see `Report` in the .proto."""

    instance: str
    uptime_seconds: float = 0
    closing: bool = False
    ephemeral: bool = False
    queued: Count = 0
    open_runs: Count = 0
    paused_runs: Count = 0
    errors: Count = 0
    losses: list[Loss] = []
    compactions: Compactions | None = None
    spool_failing: bool = False
