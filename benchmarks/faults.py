"""Each fault, met by us and by opentelemetry-sdk, against the same OTLP/gRPC server."""

import sys
import threading
import time
from contextlib import nullcontext

from benchmarks.report import heading, row
from benchmarks.rig import HOSTS, running_sidecar
from tests.support.backend import Backend, Reply
from tests.support.hosts import spool_files, spool_folder
from tests.support.sidecar import run
from tests.support.waiting import until

# The title, the host's case, the spans that it makes, and what the backend does.
FAULTS = [
    ("A burst of 50,000 spans", "burst", 50_000, None),
    ("500 spans/s for 25 s, with the backend down for 20 s", "steady", 12_500, "down"),
    ("The backend hangs; the host flushes with a 1 s timeout", "flush", 100, "hangs"),
    ("The backend hangs; the host exits", "plain", 100, "hangs"),
    ("SIGTERM to the host right after its last span", "SIGTERM", 300, None),
    ("SIGKILL to the host right after its last span", "SIGKILL", 300, None),
    ("The host calls `os._exit`", "_exit", 300, None),
    ("The host crashes", "crash", 300, None),
    ("SIGKILL to the host while what it sends to is away", "SIGKILL", 300, "away"),
    ("uvicorn drains 60 requests after SIGTERM", "uvicorn", 60, None),
    ("Celery recycles its child after each of 10 tasks", "celery", 10, None),
    ("A run hangs for 10 s after 10 spans; SIGKILL to the host", "stuck", 12, None),
    ("The host's signal handler raises a timeout amid tracing", "timeouts", None, None),
    ("Ending a run beside a busy thread", "busy", None, None),
    ("One 5 MB attribute among 100 spans", "attribute", 100, None),
    ("One unpaired surrogate in a name among 100 spans", "surrogate", 100, None),
    ("The backend rejects 40 of 100 by partial success", "plain", 100, "partial"),
    ("A forked `multiprocessing` child ends", "fork", 100, None),
    ("SIGKILL to the sidecar, with the backend down", "burst", 50_000, "restart"),
]


def meet(folder, tracer, case, made, fault):
    backend = Backend("grpc")
    if fault == "down":
        threading.Timer(20, backend.start).start()
    elif fault != "restart" and (fault, tracer) != ("away", "sdk"):
        behaviours = {"hangs": backend.hang, "partial": lambda body: Reply(rejected_spans=40)}
        backend.start().behaviour = behaviours.get(fault, backend.behaviour)
    middle = running_sidecar(folder, backend, "--allow-attribute", "big")
    with middle if tracer == "ours" else nullcontext() as sidecar:
        endpoint = sidecar.grpc if sidecar else backend.url
        if sidecar and fault == "away":
            sidecar.kill()
        command = [sys.executable, HOSTS / "fault_host.py", tracer, endpoint, case]
        host = run(command, {"C_FORCE_ROOT": "1"})
        if fault == "away":
            (sidecar or backend).start()
        if sidecar and fault != "restart":
            until(lambda: not spool_files(spool_folder(sidecar.grpc)))
            until(lambda: not sidecar.metrics()("open_runs"), 90)
        notes = []
        if fault == "hangs":
            said = host.stdout.strip()
            notes.append(said if case == "flush" else f"exits in {time.time() - float(said):.2f} s")
        if fault == "restart":
            sidecar.kill()
            sidecar.start()
            backend.start()
        backend.heal()
        counted = sum(sidecar.drained().losses().values()) if sidecar else 0
    if made is None:
        notes.append(host.stdout.strip())
    elif fault == "partial":
        said = "a line in the host's log" if host.stderr else "no sign of it"
        notes.append(f"{counted:.0f} counted as failed, and kept for a retry" if counted else said)
    else:
        lost = made - len({span.id for span in backend.spans()})
        notes.append(f"{lost:,} of {made:,} lost" if lost else "none lost")
    backend.stop()
    return "; ".join(notes)


def main(folder):
    heading("Faults", "Fault", "runtrace", "opentelemetry-sdk")
    for number, (title, *setup) in enumerate(FAULTS):
        ours = meet(folder / str(number), "ours", *setup)
        row(title, ours, "no such part" if setup[2] == "restart" else meet(folder, "sdk", *setup))
