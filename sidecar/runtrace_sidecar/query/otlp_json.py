"""A tree as an OTLP/JSON export request."""

from base64 import b64decode
from collections.abc import Iterator

import msgspec
from google.protobuf.json_format import MessageToDict
from opentelemetry.proto.trace.v1.trace_pb2 import TracesData

from runtrace.contract.framing import in_pieces
from runtrace_sidecar.journal.chunks import Payload
from runtrace_sidecar.journal.reader import StoredTree
from runtrace_sidecar.otlp import fragments

_PIECE_BYTES = 128 * 1024


def as_otlp_json(tree: StoredTree) -> Iterator[bytes]:
    """In pieces, since as objects it would take twenty times its size."""
    yield b'{"resourceSpans":['
    separator = b""
    for entry in tree.entries:
        for spans in in_pieces(entry.payload.spans, _PIECE_BYTES):
            yield separator + _resource_spans(entry.payload._replace(spans=spans))
            separator = b","
    yield b"]}"


def _resource_spans(payload: Payload) -> bytes:
    [message] = TracesData.FromString(fragments.request([payload])).resource_spans
    resource = MessageToDict(message, use_integers_for_enums=True)
    # OTLP/JSON differs from protobuf's own JSON in writing ids as hex.
    for span in resource["scopeSpans"][0]["spans"]:
        for holder in (span, *span.get("links", ())):
            for key in holder.keys() & {"traceId", "spanId", "parentSpanId"}:
                holder[key] = b64decode(holder[key]).hex()
    return msgspec.json.encode(resource)
