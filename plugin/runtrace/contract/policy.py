"""The content policy: which attributes and content may be kept.

The sidecar applies it to all that it receives, and a plugin to all that it puts on disk.
"""

import re
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple, Protocol, TypeVar

import msgspec
from msgspec.structs import replace

from runtrace.contract import metadata
from runtrace.contract.content import FREE_TEXT, free_text_in, is_code
from runtrace.contract.limits import MAX_ITEMS, MAX_NAME_CHARS
from runtrace.contract.masking import Redact, masked, redactor
from runtrace.contract.metadata import Form, Metadata
from runtrace.contract.model import MAX_COUNT, Annotation, Attributes, Content, RunTrace

_IDENTIFIER = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
PLAIN_TYPES: dict[Form, type] = {
    "label": str,
    "id": str,
    "implied": str,
    "count": int,
    "number": float,
    "flag": bool,
}
"""The type that has each form as it stands."""


class Described(Protocol):
    """A run or a span."""

    @property
    def attributes(self) -> Attributes | None: ...
    @property
    def annotations(self) -> list[Annotation[int]] | None: ...
    @property
    def content(self) -> list[Content] | None: ...
    @property
    def withheld(self) -> int: ...


D = TypeVar("D", bound=Described)


class Admitted(NamedTuple):
    attributes: Attributes
    withheld: int


class Gate:
    """Judges the attributes of a run, of one kind of span, or of one name of annotation."""

    def __init__(
        self,
        known: Metadata,
        free_text: dict[str, str],
        content: Collection[str],
        allowed: Collection[str],
        redact: Redact | None,
    ) -> None:
        self._redact = redact
        self._forms = {key: each.form for key, each in known.items()}
        self._plain_types = {key: PLAIN_TYPES.get(form) for key, form in self._forms.items()}
        # Free text is content, so allowing its key does not let it through.
        self._any_value = {key for key in allowed if key not in free_text and key not in known}
        self._any_value |= {key for key, kind in free_text.items() if kind in content}

    def keeps_as_is(self, attributes: Attributes) -> bool:
        """A quick check for the usual case: only metadata, in its plain types."""
        plain_types = self._plain_types
        for key, value in attributes.items():  # noqa: SIM110, since `all` takes twice as long.
            if plain_types.get(key) is not type(value):
                return False
        return True

    def admit(self, attributes: Attributes) -> Admitted:
        """What may be kept, with metadata in its plain type. None is absent, not withheld."""
        kept, withheld = {}, 0
        for key, value in attributes.items():
            if value is None:
                continue
            form = self._forms.get(key)
            if form and (formed := _IN_FORM[form](value)) is not None:
                kept[key] = formed
            elif key in self._any_value:
                kept[key] = masked(value, self._redact)
            else:
                withheld += 1
        return Admitted(kept, withheld)


class Policy:
    """With no arguments, it keeps only metadata. No method changes what it is given.

    In all else that it keeps, it masks keys and what `redact` matches.
    """

    def __init__(
        self,
        content: Collection[str] = (),
        allowed: Collection[str] = (),
        redact: Iterable[str] = (),
    ) -> None:
        self.redact = tuple(redact)
        self._redact = redactor(self.redact)
        self.content = frozenset(content)
        self.allowed = frozenset(allowed)

        def gate(known: Metadata, free_text: dict[str, str] = FREE_TEXT) -> Gate:
            return Gate(known, free_text, self.content, self.allowed, self._redact)

        self.run_gate = gate(metadata.RUN)
        self._span_gates: dict[str | None, Gate] = {
            kind: gate(metadata.ANY_SPAN | known) for kind, known in metadata.SPANS.items()
        }
        self._other_span_gate = gate(metadata.ANY_SPAN)
        self._annotation_gates = {
            name: gate(known, free_text_in(name)) for name, known in metadata.ANNOTATIONS.items()
        }
        self._other_annotation_gate = gate({})

    def span_gate(self, kind: str | None) -> Gate:
        return self._span_gates.get(kind, self._other_span_gate)

    def annotation_gate(self, name: str) -> Gate:
        return self._annotation_gates.get(name, self._other_annotation_gate)

    def screen(self, item: D, gate: Gate) -> D:
        """The run or span itself if all of it may be kept, or else a copy with the rest counted."""
        attributes, annotations, content = item.attributes, item.annotations, item.content
        if not (annotations or content) and (not attributes or gate.keeps_as_is(attributes)):
            return item
        admitted = gate.admit(attributes or {})
        kept = [
            Content(each.kind, masked(each.value, self._redact))
            for each in content or ()
            if each.kind in self.content
        ]
        return replace(  # type: ignore[type-var]
            item,
            attributes=admitted.attributes or None,
            annotations=annotations and [self._screen_annotation(each) for each in annotations],
            content=kept or None,
            withheld=item.withheld + admitted.withheld + len(content or ()) - len(kept),
        )

    def _screen_annotation(self, note: Annotation[int]) -> Annotation[int]:
        gate = self.annotation_gate(note.name)
        if not note.attributes or gate.keeps_as_is(note.attributes):
            return note
        attributes, withheld = gate.admit(note.attributes)
        return replace(note, attributes=attributes, withheld=note.withheld + withheld)

    def screen_run(self, run: RunTrace[int]) -> RunTrace[int]:
        spans = [self.screen(span, self.span_gate(span.kind)) for span in run.spans or ()]
        return replace(self.screen(run, self.run_gate), spans=spans)


def _text(value: object) -> str | None:
    return value[:MAX_NAME_CHARS] if isinstance(value, str) else None


def _codes(values: object) -> list[str] | None:
    if isinstance(values, list) and len(values) <= MAX_ITEMS and all(map(is_code, values)):
        return values
    return None


def _number(value: object, kind: Any) -> Any:
    """As leniently as a run's own fields are read: 7.0 and "7" are 7."""
    try:
        return msgspec.convert(int(value) if type(value) is bool else value, kind, strict=False)
    except msgspec.ValidationError:
        return None


def _count(value: object) -> int | None:
    # Not as a `Count`: msgspec would hash that type, and lose an exception that a signal raises.
    number = _number(value, int)
    return number if number is not None and 0 <= number <= MAX_COUNT else None


def _paths(paths: object) -> list[list[int | str]] | None:
    """nom's issue paths. An object's keys may be data, so only identifier-like ones pass."""
    if not (isinstance(paths, list) and all(isinstance(path, list) for path in paths)):
        return None
    return [[_path_segment(segment) for segment in path] for path in paths[:MAX_ITEMS]]


def _path_segment(segment: object) -> int | str:
    if type(segment) is int or (type(segment) is str and _IDENTIFIER.fullmatch(segment)):
        return segment
    return "*"


_IN_FORM: dict[Form, Callable[[object], object]] = {
    "label": _text,
    "id": _text,
    "implied": _text,
    "code": lambda value: value if is_code(value) else None,
    "count": _count,
    "number": lambda value: _number(value, float),
    "flag": lambda value: value if isinstance(value, bool) else None,
    "paths": _paths,
    "codes": _codes,
}
