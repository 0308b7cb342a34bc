"""What a receiver hands to the pipeline, and what it gets back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from runtrace.contract import from_json, from_protobuf, value_counts
from runtrace.contract.limits import MIB
from runtrace.contract.model import Report, RunTrace
from runtrace.contract.refusals import BadRecord

HUGE_BYTES = 4 * MIB


class Encoding(NamedTuple):
    decode: Callable[[Any], RunTrace[int]]
    at_most_values: Callable[[Any], int]
    count_values: Callable[[Any], int]


JSON = Encoding(from_json.decode_run, value_counts.at_most_in_json, value_counts.in_json)
PROTOBUF = Encoding(from_protobuf.decode_run, len, value_counts.in_protobuf)


class Request(NamedTuple):
    service: str | None
    batch_id: str | None
    report: Report | None
    split: Callable[[], Sequence[Any]]
    """Gives the encoded records."""
    encoding: Encoding
    spool: str | None = None
    """The name of the sender's folder in the spool."""
    is_swept: bool = False
    """It lay in the spool, and so is no sign of life."""


@dataclass
class Verdict:
    accepted: int = 0
    duplicates: int = 0
    rejected: dict[int, BadRecord] = field(default_factory=dict)
    sidecar_id: str = ""
    """Set if this sidecar sweeps the sender's folder."""
