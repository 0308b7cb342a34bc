"""RunTraces in their JSON form: made up, and recorded."""

import json
import os
import uuid
from pathlib import Path

from opentelemetry.proto.trace.v1.trace_pb2 import ScopeSpans

from runtrace.contract.from_json import decode_run, split_body
from runtrace.contract.policy import Policy
from tests.support.otlp import Span

ROOT = Path(__file__).parents[2]
RECORDINGS = ROOT / "tests" / "recordings"
FEVEX_FILES = sorted((RECORDINGS / "fevex").glob("*.jsonl"))
CANARY = "CANARY-7f3a"
TIMES = {"startedAt": "2027-01-02T09:00:00.000Z", "endedAt": "2027-01-02T09:00:01.500Z"}


def read_lines(path):
    return [json.loads(line) for line in path.read_bytes().split(b"\n") if line]


def recorded(name="*"):
    files = sorted((RECORDINGS / "fevex").glob(f"{name}.jsonl"))
    return [run for file in files for run in read_lines(file)]


def a_run(**fields):
    return (
        {"runId": str(uuid.uuid4()), "agentName": "support", "status": "completed"} | TIMES | fields
    )


def a_span(**fields):
    base = {"id": str(uuid.uuid4()), "kind": "tool", "name": "search", "status": "completed"}
    return base | TIMES | fields


def some_runs(count, spans=0, **fields):
    shared = [a_span() for _ in range(spans)]
    return [a_run(spans=shared, **fields) for _ in range(count)]


def bulky_runs(count, **fields):
    """About 4 kB each that no compression shrinks."""
    return [
        a_run(spans=[a_span(attributes={"toolCallId": os.urandom(2000).hex()})], **fields)
        for _ in range(count)
    ]


def translate(run, content=(), allowed=()):
    """The run's OTLP spans, its own first."""
    # Here, since `make test-plugin` imports this module without the sidecar's package.
    from runtrace_sidecar.otlp.encoder import encode
    from runtrace_sidecar.processors.normalise import normalise
    from runtrace_sidecar.processors.screening import screen

    [record] = split_body(json.dumps(run).encode(), lines=False)
    encoded = encode(screen(normalise(decode_run(record)), Policy(content, allowed)), 2**27)
    return [Span(span) for span in ScopeSpans.FromString(encoded).spans]
