"""Where the CPU goes: the sidecar's stages, its threads at a trickle, and each runtime's floor."""

import gc
import json
import time
from collections import Counter
from contextlib import closing
from pathlib import Path
from statistics import median
from types import SimpleNamespace

from benchmarks.adapters import host
from benchmarks.operations import counting_backend, ten_spans
from benchmarks.report import figure, heading, row
from benchmarks.rig import running_sidecar
from benchmarks.workloads import WORKLOADS, generate
from runtrace import Plugin
from runtrace.contract.limits import BATCH_RUNS
from runtrace.contract.policy import Policy
from runtrace_sidecar.exporter.exporter import Exporter
from runtrace_sidecar.ingest.requests import JSON, PROTOBUF
from runtrace_sidecar.journal.entries import Entry, index_row, pack
from runtrace_sidecar.journal.journal import Changes, Journal
from runtrace_sidecar.otlp.encoder import encode
from runtrace_sidecar.processors.accounting import Tally
from runtrace_sidecar.processors.normalise import normalise
from runtrace_sidecar.processors.screening import screen
from tests.support.protobuf import as_protobuf


def stages(folder, records, decode):
    spent, last, policy = Counter(), time.process_time(), Policy()

    def lap(stage):
        nonlocal last
        spent[stage] -= last - (last := time.process_time())

    with closing(Journal(folder, 2**30)) as journal:
        exporter = Exporter(journal, SimpleNamespace(send=lambda request: None), lambda go: go())
        for start in range(0, len(records), BATCH_RUNS):
            last = time.process_time()
            runs = list(map(decode, records[start : start + BATCH_RUNS]))
            lap("Decode")
            segments = list(map(normalise, runs))
            lap("Normalise")
            segments = [screen(each, policy) for each in segments]
            lap("Policy")
            tally = Tally("bench")
            for each in segments:
                tally.add(each)
            lap("Account")
            encoded = [encode(each, 2**26) for each in segments]
            lap("Encode")
            journal.history.find_runs([run.run_id for run in runs])
            entries = [
                Entry(index_row(each, len(spans)), spans, each.span_count)
                for each, spans in zip(segments, encoded, strict=True)
            ]
            with journal.commit([Changes(list(pack("bench", b"", b"", entries)))]):
                pass
            lap("Journal")
            while exporter.send_due(0):
                exporter.take_answers(0)
            lap("Read back")
    return spent


def threads(pid):
    """Each thread's CPU seconds and wake-ups so far."""
    found = {
        task.name: (task / "schedstat").read_text().split()
        for task in Path(f"/proc/{pid}/task").iterdir()
    }
    return {name: (int(stat[0]) / 1e9, int(stat[2])) for name, stat in found.items()}


def main(folder):
    columns = ("Decode", "Normalise", "Policy", "Account", "Encode", "Journal", "Read back")
    heading("The sidecar's stages, without the network: µs per span", "Workload", *columns)
    for number, workload in enumerate(WORKLOADS[:-1]):
        for door in ("gRPC", "HTTP"):
            runs = generate(workload, 1, fevex=door == "HTTP")
            spans = sum(1 + len(run["spans"]) for run in runs)
            if door == "gRPC":
                records, decode = list(map(as_protobuf, runs)), PROTOBUF.decode
            else:
                records, decode = [json.dumps(run).encode() for run in runs], JSON.decode
            gc.freeze()
            spent = stages(folder / f"{number}-{door}", records, decode)
            row(
                f"{workload.name}, {door}", *(figure(each / spans * 1e6) for each in spent.values())
            )

    heading("The sidecar at a trickle: per 10-span run", "CPU, µs", "Threads that wake", "Wake-ups")
    backend = counting_backend().start()
    with running_sidecar(folder / "trickle", backend) as sidecar, Plugin(sidecar.grpc) as plugin:
        for number in range(55):
            if number == 5:
                before = threads(sidecar.process.pid)
            ten_spans(plugin, number)
            time.sleep(0.2)
        after = threads(sidecar.process.pid)
    backend.stop()
    used = [
        [now - then for now, then in zip(after[name], before.get(name, (0, 0)), strict=True)]
        for name in after
    ]
    cpu, wakes = (sum(column) / 50 for column in zip(*used, strict=True))
    row(figure(cpu * 1e6), sum(woken >= 50 for _, woken in used), figure(wakes))

    heading("What the same hooks cost when they do nothing: µs a run", "Runtime", "Floor")
    for runtime in ("langgraph", "openai_agents", "pydantic_ai", "strands"):
        row(runtime, figure(median(on - off for on, off in host(runtime, "idle", "unix:none"))))
