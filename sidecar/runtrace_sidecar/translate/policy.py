"""The sidecar's content gate: which attributes and content may leave, as encoders per key."""

from collections.abc import Collection

from runtrace.contract import metadata
from runtrace.contract.content import FREE_TEXT, free_text_in
from runtrace.contract.model import Attributes, Content
from runtrace_sidecar.translate import mapping, values
from runtrace_sidecar.translate.fragments import EVENT_ATTRIBUTE, SPAN_ATTRIBUTE
from runtrace_sidecar.translate.values import Encoder

Gate = dict[str, Encoder]


class Policy:
    """A key that has no encoder in its gate does not pass."""

    def __init__(self, content: Collection[str] = (), allowed: Collection[str] = ()) -> None:
        self._kinds = content
        self._allowed = allowed
        self.run = self._gate(SPAN_ATTRIBUTE, metadata.RUN)
        self.unknown_span = self._gate(SPAN_ATTRIBUTE, metadata.ANY_SPAN)
        self.spans: dict[str | None, Gate] = {
            kind: self._gate(SPAN_ATTRIBUTE, metadata.ANY_SPAN | known)
            for kind, known in metadata.SPANS.items()
        }
        self.unknown_annotation = self._gate(EVENT_ATTRIBUTE, {})
        self.annotations = {
            name: self._gate(EVENT_ATTRIBUTE, known, free_text_in(name))
            for name, known in metadata.ANNOTATIONS.items()
        }
        self._content = {
            kind: mapping.CONTENT[kind] for kind in content if kind not in FREE_TEXT.values()
        }
        self._content_gate = {
            key: values.content(SPAN_ATTRIBUTE, key) for key in self._content.values()
        }

    def _gate(
        self, tag: bytes, known: metadata.Metadata, free_text: dict[str, str] = FREE_TEXT
    ) -> Gate:
        # Free text is content, so --allow-attribute cannot open it.
        gate = {
            key: values.anything(tag, mapping.ALLOWED_PREFIX + key)
            for key in self._allowed
            if key not in free_text
        }
        for key, kind in free_text.items():
            if kind in self._kinds:
                gate[key] = values.content(tag, mapping.CONTENT[kind])
        for key, (name, form) in known.items():
            gate[key] = values.metadata(tag, name, form)
        return gate

    def content(self, items: list[Content]) -> tuple[bytes, int]:
        """The encoded content that may pass, and how many items may not."""
        by_key: dict[str, list[object]] = {}
        for item in items:
            if key := self._content.get(item.kind):
                by_key.setdefault(key, []).append(item.value)
        encoded = b"".join(
            self._content_gate[key](found if len(found) > 1 else found[0])
            for key, found in by_key.items()
        )
        return encoded, len(items) - sum(map(len, by_key.values()))


def admit(gate: Gate, attributes: Attributes) -> tuple[bytes, int]:
    """The encoded attributes that pass a gate, and how many did not."""
    encoded, dropped = b"", 0
    for key, value in attributes.items():
        try:
            encoded += gate[key](value)
        except (KeyError, TypeError):
            dropped += value is not None
    return encoded, dropped
