import json
import os
import random
import resource
import subprocess
import threading
from contextlib import closing

import pytest

from runtrace_sidecar.journal.journal import Journal
from tests.support.backend import Reply
from tests.support.runs import a_run, a_span, bulky_runs, some_runs
from tests.support.sidecar import peak_memory, runtrace
from tests.support.waiting import until, web

MIB = 2**20


def refusal(sidecar):
    result = runtrace("serve", *sidecar.arguments())
    assert result.returncode == 1
    [line] = result.stderr.splitlines()
    return line


def test_kill_9_at_random_moments_under_load(new_sidecar, backend, new_plugin):
    sidecar, rng = new_sidecar(backend=backend), random.Random(9)
    plugin = new_plugin(sidecar.grpc)
    stop, made = threading.Event(), []

    def load():
        while not stop.wait(0.002):
            with plugin.run("a") as run, run.tool("t"):
                made.append(run.run_id)
            plugin.flush(0)

    (loader := threading.Thread(target=load)).start()
    for _ in range(6):
        goal = plugin.stats().exported + rng.randrange(1, 200)
        until(lambda goal=goal: plugin.stats().exported >= goal)
        sidecar.kill()
        sidecar.start().metrics()
    stop.set()
    loader.join()
    assert plugin.flush(30)
    metrics = sidecar.drained()
    assert metrics("traces_received_total") == metrics("traces_exported_total") == len(made)
    assert set(backend.run_ids()) == set(made)
    # What a kill makes the sidecar send again is identical, so that backends can merge it.
    assert len({span.raw.SerializeToString() for span in backend.spans()}) == 2 * len(made)


def test_sigterm_drains_to_a_backend_that_has_come_back(sidecar, backend):
    backend.behaviour = lambda body: Reply(503, retry_after=200)
    sidecar.send(some_runs(50))
    until(lambda: backend.headers)
    backend.heal()
    assert sidecar.terminate() == 0
    assert len(backend.spans()) == 50


@pytest.mark.parametrize("stop", ["terminate", "kill"])
def test_a_stop_with_the_backend_hanging_keeps_10_000_spans(stop, new_sidecar, either_backend):
    either_backend.behaviour = either_backend.hang
    sidecar = new_sidecar(backend=either_backend, env={"OTEL_EXPORTER_OTLP_TIMEOUT": "0"})
    sidecar.send(some_runs(1000, spans=9))
    until(lambda: either_backend.headers)
    assert not getattr(sidecar, stop)()
    assert stop == "kill" or "1000 pending run(s) stay in the journal" in sidecar.log
    either_backend.heal()
    assert sidecar.start().drained()("traces_exported_total") == 1000
    assert len(either_backend.spans()) == 10_000


@pytest.fixture
def small_disk(tmp_path):
    """A real file system of 4 MiB."""
    disk = tmp_path / "disk"
    disk.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=4m", "tmpfs", disk]
    if subprocess.run(mount, capture_output=True).returncode:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("mounting a tmpfs needs root")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


def test_a_full_disk_refuses_runs_but_counts_drains_and_recovers(small_disk, new_sidecar, backend):
    backend.behaviour = lambda body: Reply(503)
    sidecar = new_sidecar(backend=backend, start=False)
    sidecar.data = small_disk / "data"
    sidecar.start().send(some_runs(10))
    with pytest.raises(OSError, match="No space"):
        (small_disk / "filler").write_bytes(bytes(5 * MIB))

    loss = {"outcome": "dropped", "stage": "plugin", "reason": "queue_full", "count": 4}
    report = {"runtrace-report": json.dumps({"instance": "i", "losses": [loss]})}
    refused = sidecar.post(runs := some_runs(5), headers=report)
    assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
    assert web.get(sidecar.metrics_url.replace("metrics", "readyz")).status_code == 503
    backend.heal()
    metrics = sidecar.drained()
    assert (metrics("journal_writable"), metrics("traces_deferred_total")) == (0, 5)
    assert metrics.losses() == {("dropped", "plugin", "queue_full"): 4}
    assert sidecar.log.count("free or repair the disk") == 1

    (small_disk / "filler").unlink()
    assert sidecar.send(runs)["accepted"] == 5
    sidecar.drained()
    sidecar.kill()
    metrics = sidecar.start().metrics()
    assert metrics("traces_exported_total") == len(backend.spans()) == 15
    assert metrics("traces_dropped_total") == 4


def test_on_a_disk_smaller_than_the_limit_history_makes_way(small_disk, new_sidecar):
    sidecar = new_sidecar(start=False)
    sidecar.data = small_disk / "data"
    sidecar.start()
    for _ in range(120):
        runs = bulky_runs(25)
        until(lambda runs=runs: sidecar.post(runs).status_code == 200, timeout=5)
    assert sidecar.metrics()("traces_exported_total") == 3000


def test_a_read_only_disk_is_one_line_at_start(small_disk, new_sidecar):
    sidecar = new_sidecar(start=False)
    sidecar.data = small_disk / "data"
    sidecar.start().terminate()
    subprocess.run(["mount", "-o", "remount,ro", small_disk], check=True)
    assert "Read-only file system" in refusal(sidecar)


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux")
def test_writes_that_start_to_fail_lose_nothing(sidecar, backend, new_plugin):
    plugin = new_plugin(sidecar.grpc)
    resource.prlimit(sidecar.process.pid, resource.RLIMIT_FSIZE, (4096, -1))
    plugin.export(a_run())
    until(lambda: sidecar.metrics()("traces_deferred_total") >= 2)
    resource.prlimit(sidecar.process.pid, resource.RLIMIT_FSIZE, (-1, -1))
    assert plugin.flush(20)
    assert sidecar.drained()("traces_received_total") == len(backend.spans()) == 1


def test_at_max_disk_history_goes_then_failed_runs_and_pending_ones_never(new_sidecar, backend):
    sidecar = new_sidecar("--max-disk", "8MiB", backend=backend)
    sizes = []

    def post(runs):
        status = sidecar.post(runs).status_code
        sizes.append(sum(file.stat().st_size for file in sidecar.data.iterdir()))
        return status

    def holds(state):
        return bool(sidecar.get("/v1/runs", delivery=state, limit=1)["runs"])

    backend.behaviour = lambda body: Reply(rejected_spans=1)
    post(bulky_runs(200))
    sidecar.drained()
    backend.heal()
    for runs in [some_runs(1500) for _ in range(25)] + [bulky_runs(200) for _ in range(10)]:
        until(lambda runs=runs: post(runs) == 200)
    assert sidecar.drained()("traces_evicted_total") == 0

    backend.behaviour = lambda body: Reply(503)
    backend.accepted.clear()
    pending = []
    while post(runs := bulky_runs(100)) == 200:
        pending += runs
        assert holds("failed") or not holds("exported")
    metrics = sidecar.metrics()
    assert metrics("traces_evicted_total") == 200
    assert metrics("last_loss_timestamp_seconds", outcome="evicted") > 0
    assert metrics("journal_undelivered_bytes") > 0.9 * metrics("journal_capacity_bytes")
    assert 5 * MIB < max(sizes) <= 8 * MIB

    backend.heal()
    sidecar.drained()
    assert sorted(backend.run_ids()) == sorted(run["runId"] for run in pending)
    assert post(runs) == 200


def test_a_second_sidecar_on_the_folder_refuses(new_sidecar):
    first, second = new_sidecar(), new_sidecar(start=False)
    second.data = first.data
    assert "another sidecar is using" in refusal(second)
    assert first.send(a_run())["accepted"] == 1


def test_a_backlog_of_a_million_spans_drains_in_bounded_memory(new_sidecar, new_backend):
    backend = new_backend(start=False)
    sidecar = new_sidecar(backend=backend)
    body = json.dumps(
        [a_run(runId=f"ID-{n}", spans=[a_span(id=str(i)) for i in range(99)]) for n in range(50)]
    )
    for number in range(200):
        sidecar.send(body.replace('"ID-', f'"{number}-'))
    assert sidecar.metrics()("traces_pending") == 10_000

    arrived = []
    backend.behaviour = lambda body: arrived.append(body.count(b"runtrace.status")) or Reply()
    backend.start()
    meanwhile = 0
    while sidecar.metrics()("traces_exported_total") < 10_000:
        meanwhile += bool(arrived) and sidecar.send(a_run())["accepted"]
    assert not sidecar.drained().losses()
    assert meanwhile > 0
    assert sum(arrived) == 1_000_000 + meanwhile
    assert peak_memory(sidecar.process) < 150 * MIB


def test_a_data_folder_that_is_out_of_reach_for_a_while(sidecar):
    moved = sidecar.data.rename(sidecar.data.with_name("moved"))
    sidecar.data.touch()
    assert sidecar.post(run := a_run()).status_code == 503
    sidecar.data.unlink()
    moved.rename(sidecar.data)
    assert sidecar.send(run)["accepted"] == 1


def test_remembered_batches_and_reports_cannot_fill_a_small_journal(tmp_path):
    with closing(Journal(tmp_path, 8 * MIB)) as journal:
        for thousand in range(30):
            with journal.database.counting(fsync=False) as ledger:
                for number in range(1000):
                    ledger.advance(1, f"{thousand}-{number}" * 20)
        assert journal.path.stat().st_size < MIB
