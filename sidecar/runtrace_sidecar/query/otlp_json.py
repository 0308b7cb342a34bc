"""A tree as an OTLP/JSON export request."""

from base64 import b64decode
from typing import Any

from google.protobuf.json_format import MessageToDict
from opentelemetry.proto.trace.v1.trace_pb2 import TracesData

from runtrace_sidecar.journal.reader import StoredTree
from runtrace_sidecar.otlp import fragments


def as_otlp_json(tree: StoredTree) -> dict[str, Any]:
    encoded = fragments.request(entry.payload for entry in tree.entries)
    request = MessageToDict(TracesData.FromString(encoded), use_integers_for_enums=True)
    # OTLP/JSON differs from protobuf's own JSON in writing ids as hex.
    for resource in request.setdefault("resourceSpans", []):
        for span in resource["scopeSpans"][0]["spans"]:
            for holder in (span, *span.get("links", ())):
                for key in holder.keys() & {"traceId", "spanId", "parentSpanId"}:
                    holder[key] = b64decode(holder[key]).hex()
    return request
