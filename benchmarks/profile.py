"""Where the CPU goes: the sidecar's stages, its threads at a trickle, and each runtime's floor."""

import gc
import json
import time
from collections import Counter
from contextlib import closing
from pathlib import Path
from statistics import median
from types import SimpleNamespace

from runtrace_sidecar.journal.store import Journal
from runtrace_sidecar.otlp.policy import Policy

from benchmarks.adapters import host
from benchmarks.operations import counting_backend, ten_spans
from benchmarks.report import figure, heading, row
from benchmarks.rig import running_sidecar
from benchmarks.workloads import WORKLOADS, generate
from runtrace import Plugin
from runtrace.contract import from_json, from_protobuf
from runtrace.contract.limits import BATCH_RUNS
from runtrace.export.finished import encode_finished
from runtrace_sidecar.exporter.exporter import Sender
from runtrace_sidecar.ingest import Ingest


def stages(folder, records, decode):
    spent, last = Counter(), time.process_time()

    def lap(stage):
        nonlocal last
        spent[stage] -= last - (last := time.process_time())

    with (
        closing(Journal(folder, 2**30)) as journal,
        closing(Ingest(journal, Policy(), embedded=False)) as ingest,
    ):
        sender = Sender(journal, SimpleNamespace(send=lambda request: None))
        for start in range(0, len(records), BATCH_RUNS):
            last = time.process_time()
            runs = list(map(decode, records[start : start + BATCH_RUNS]))
            lap("decode")
            translated = list(map(ingest._translator.translate, runs))
            lap("translate")
            journal.find([run.run_id for run in runs])
            with journal.transaction():
                journal.append(ingest._pack("bench", translated), "pending")
            lap("journal")
            for each in translated:
                ingest.tally.add("bench", each.run, each.trace_id)
            lap("tally")
            while sender.step():
                pass
            lap("read back")
    return spent


def threads(pid):
    """Each thread's CPU seconds and wake-ups so far."""
    found = {
        task.name: (task / "schedstat").read_text().split()
        for task in Path(f"/proc/{pid}/task").iterdir()
    }
    return {name: (int(stat[0]) / 1e9, int(stat[2])) for name, stat in found.items()}


def main(folder):
    columns = ("Decode", "Translate", "Journal", "Tally", "Read back")
    heading("The sidecar's stages, without the network: µs per span", "Workload", *columns)
    for number, workload in enumerate(WORKLOADS[:-1]):
        for door in ("gRPC", "HTTP"):
            runs = generate(workload, 1, fevex=door == "HTTP")
            spans = sum(1 + len(run["spans"]) for run in runs)
            records, decode = [json.dumps(run).encode() for run in runs], from_json.decode_run
            if door == "gRPC":
                records, decode = (
                    [encode_finished(run, ())[1] for run in runs],
                    from_protobuf.decode_run,
                )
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
