"""The attributes, annotations and content of one run or span, screened as they are given."""

from msgspec import Struct, msgpack

from runtrace.contract.limits import MIB
from runtrace.contract.model import Annotation, Attributes, Content
from runtrace.contract.policy import Gate, Policy
from runtrace.recorder.known_policy import METADATA_ONLY, KnownPolicy

_MAX_BYTES = 8 * MIB
"""Past this, only metadata is added."""
_MAX_ANNOTATIONS = 10_000
_MAX_WITHHELD_KEYS = 1000


class Notes(Struct, gc=False):
    """Its values are `bounded`, and have passed the plugin's own content gate."""

    attributes: Attributes | None = None
    annotations: list[Annotation[int]] | None = None
    content: list[Content] | None = None
    withheld: int = 0
    withheld_keys: set[str] | None = None
    """Attributes that count as withheld once, however often they are set."""
    size: int = 0
    screened_by: Policy | None = None
    """A policy that keeps all of it, if one is known to."""

    def add(self, said: "Notes", known: KnownPolicy, kind: str | None) -> int:
        """Add what may be kept of `said`, and return its size. A run's `kind` is None."""
        has_room = self.size < _MAX_BYTES
        policy = known.policy if has_room else METADATA_ONLY
        kept = policy.screen(said, _gate(policy, kind))
        size = _size(kept)
        if kept is not said and has_room and kept.has_withheld():
            whole_size = _size(said)
            if known.may_hold(whole_size - size):
                kept, size, self.screened_by = said, whole_size, None
        if self.screened_by is not policy:
            self.screened_by = None
        if kept.annotations:
            if len(self.annotations or ()) >= _MAX_ANNOTATIONS:
                raise OverflowError
            self.annotations = self.annotations or []
            self.annotations += kept.annotations
        if kept.content:
            self.content = self.content or []
            self.content += kept.content
        if said.attributes:
            self._set(said.attributes, kept.attributes or {})
        else:
            self.withheld += kept.withheld
        self.size += size
        return size

    def _set(self, said: Attributes, kept: Attributes) -> None:
        if self.attributes:
            for key in said.keys() & self.attributes.keys():
                self.size -= _size(Notes({key: self.attributes.pop(key)}))
            self.attributes |= kept
        else:
            self.attributes = kept
        if len(kept) < len(said) or self.withheld_keys:
            keys = self.withheld_keys = self.withheld_keys or set()
            self.withheld -= len(keys)
            keys.update(said)
            keys.difference_update(kept)
            self.withheld += len(keys)
            if len(keys) > _MAX_WITHHELD_KEYS:
                keys.clear()

    def has_withheld(self) -> bool:
        return bool(self.withheld) or any(note.withheld for note in self.annotations or ())

    def screened(self, policy: Policy, kind: str | None) -> "Notes":
        return self if self.screened_by is policy else policy.screen(self, _gate(policy, kind))


def _gate(policy: Policy, kind: str | None) -> Gate:
    return policy.run_gate if kind is None else policy.span_gate(kind)


def _size(notes: Notes) -> int:
    said = notes.attributes or notes.annotations or notes.content
    return len(msgpack.encode(said)) if said else 0
