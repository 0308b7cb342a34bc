"""Where a run belongs: its place in a tree, and the session, user and tags that it inherits."""

import json
from collections.abc import Callable, Mapping
from typing import NamedTuple

from runtrace.contract import ids
from runtrace.recorder.context import Scope, current
from runtrace.recorder.frames import reaches_its_try
from runtrace.recorder.values import text

_SAVED_FORM = "runtrace/1"


class Labels(NamedTuple):
    session: str = ""
    user: str = ""
    tags: Mapping[str, str] = {}

    @classmethod
    def of(cls, session: object, user: object, tags: Mapping[str, object] | None) -> "Labels":
        texts = {}
        if tags is not None and isinstance(tags, Mapping):  # That check alone is slow on None.
            texts = {text(key): text(value) for key, value in tags.items()}
        return cls(text(session), text(user), texts)

    def under(self, outer: "Labels") -> "Labels":
        if outer is NO_LABELS:
            return self
        tags = {**outer.tags, **self.tags}
        return Labels(self.session or outer.session, self.user or outer.user, tags)


NO_LABELS = Labels()


class Labelled(Scope):
    def __init__(self, session: "Session", labels: Labels) -> None:
        self.session = session
        self.labels = labels


class Session:
    """Labels every run that starts inside its `with` block. It may be entered many times."""

    def __init__(self, labels: Callable[[], Labels]) -> None:
        self._labels = labels

    def __enter__(self) -> None:
        Labelled(self, self._labels()).__enter__(2)

    @reaches_its_try
    def __exit__(self, *error: object) -> None:
        try:
            self._leave()
        except BaseException:  # From a signal handler, which must not leave these labels on.
            self._leave()
            raise

    def _leave(self) -> None:
        scope = current()
        while scope and not (isinstance(scope, Labelled) and scope.session is self):
            scope = scope.outer
        if scope:
            scope.leave()


class Place(NamedTuple):
    """A run or one of its spans, as a parent. `span_id` is the run's id for the run itself."""

    run_id: str
    span_id: str
    root_run_id: str
    continued: str
    """The traceparent that the whole tree continues, or ""."""
    labels: Labels

    def trace_id(self) -> bytes:
        return ids.trace_id(self.root_run_id, ids.parse_traceparent(self.continued))

    def traceparent(self) -> str:
        span_id = ids.span_id(self.run_id, self.span_id)
        return str(ids.TraceParent(self.trace_id(), span_id, ids.SAMPLED))

    def save(self) -> str:
        place = [self.run_id, self.span_id, self.root_run_id, self.continued]
        labels = [self.labels.session, self.labels.user, self.labels.tags]
        return json.dumps([_SAVED_FORM, *place, *labels], separators=(",", ":"))

    def without_labels(self) -> "Place":
        return self._replace(labels=NO_LABELS)

    @classmethod
    def load(cls, saved: str) -> "Place":
        form, run_id, span_id, root_run_id, continued, session, user, tags = json.loads(saved)
        if form != _SAVED_FORM:
            raise ValueError(form)
        labels = Labels.of(session, user, tags)
        return cls(text(run_id), text(span_id), text(root_run_id), text(continued), labels)
