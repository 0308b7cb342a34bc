"""Chooses a new run's parent. Nothing here reads or changes any state."""

from msgspec import Struct

from runtrace.contract.ids import parse_traceparent
from runtrace.recorder.lineage import Place


class Parentage(Struct, frozen=True, gc=False):
    parent: Place | None
    continued: str
    """The traceparent that the run's tree continues, or ""."""


def choose_parent(
    *,
    given: Place | None = None,
    resumes: Place | None = None,
    traceparent: str = "",
    enclosing: Place | None = None,
    ambient: str = "",
) -> Parentage:
    """The first of its arguments that is there. `ambient` is the current OpenTelemetry span.

    One exception: a resumed run stays in the enclosing run if that is in the paused run's tree,
    as when a coordinator and its sub-agent both resume.
    """
    parent, continued = given or enclosing, ambient
    if traceparent and not given and parse_traceparent(traceparent):
        parent, continued = None, traceparent
    if resumes and not given and not (parent and parent.root_run_id == resumes.root_run_id):
        parent = resumes
    return Parentage(parent, parent.continued if parent else continued)
