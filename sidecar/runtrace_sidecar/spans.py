"""Typed spans: what every receiver gives, and every later stage is a function of.

Ids are final, times are Unix nanoseconds with no end before its start, and counts and costs are
sound. Attributes keep the names that contract/metadata.py lists until they are encoded.
"""

from msgspec import Struct

from runtrace.contract.model import Annotation, Attributes, Content, Cost, Part, Status, Usage

HOST_LOST = "host_lost"


class TypedSpan(Struct, frozen=True, gc=False, omit_defaults=True):
    span_id: bytes
    parent_id: bytes
    started_at: int
    ended_at: int
    status: Status
    code: str | None
    kind: str | None
    name: str | None
    """Of a model call, the model."""
    provider: str | None = None
    usage: Usage | None = None
    cost: Cost | None = None
    attributes: Attributes | None = None
    annotations: list[Annotation[int]] | None = None
    content: list[Content] | None = None
    withheld: int = 0
    """How many attributes and pieces of content were left out."""
    addendum: bool = False
    """No new work: it adds to its parent, which has been exported."""


class SpanLink(Struct, frozen=True, gc=False):
    relation: str | None
    trace_id: bytes
    span_id: bytes
    flags: int


class RunHeader(Struct, frozen=True, gc=False, omit_defaults=True):
    """What the spans of a run share, and what its own span has beyond any other."""

    run_id: str
    trace_id: bytes
    flags: int
    """The W3C trace flags."""
    span: TypedSpan
    parent_run_id: str | None = None
    root_run_id: str | None = None
    session_id: str | None = None
    user_id: str | None = None
    model: str | None = None
    tags: dict[str, str] | None = None
    links: list[SpanLink] | None = None
    dropped_links: int = 0
    service_version: str | None = None
    environment: str | None = None


class Segment(Struct, frozen=True, gc=False, omit_defaults=True):
    """The spans of one run that arrived together: all of them, unless there is a `part`."""

    run: RunHeader
    spans: list[TypedSpan]
    """Those that have ended."""
    ends_run: bool
    """Whether the run's own span is final, and is exported with these."""
    open_spans: list[TypedSpan] | None = None
    part: Part | None = None

    @property
    def span_count(self) -> int:
        return len(self.spans) + self.ends_run
