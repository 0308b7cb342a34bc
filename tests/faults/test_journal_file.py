"""The journal's file is damaged, too new, too large, or held by another program."""

import os
import random
import sqlite3
import sys
from contextlib import closing, nullcontext, suppress

import pytest

from runtrace_sidecar.journal.chunks import Damaged
from runtrace_sidecar.journal.journal import Journal
from runtrace_sidecar.journal.reader import Reader
from tests.support.backend import Reply
from tests.support.runs import a_run, bulky_runs, some_runs
from tests.support.sidecar import peak_memory, runtrace
from tests.support.waiting import until, web

MIB = 2**20


def ids(runs):
    return sorted(run["runId"] for run in runs)


def zero_page(path, number):
    with path.open("r+b") as file:
        file.seek((number - 1) * 4096)
        file.write(bytes(4096))


def zero_first_leaf(path, table):
    with closing(sqlite3.connect(path)) as db:
        query = "SELECT pageno FROM dbstat WHERE name = ? AND pagetype = 'leaf' ORDER BY path"
        number = db.execute(query, (table,)).fetchone()[0]
    zero_page(path, number)


def with_history_and_a_backlog(sidecar, backend):
    history, pending = some_runs(1500, spans=3), some_runs(500)
    for start in range(0, 1500, 100):
        sidecar.send(history[start : start + 100])
    until(lambda: not sidecar.get("/v1/status")["counters"]["pending"])
    backend.behaviour = lambda body: Reply(503)
    sidecar.send(pending)
    sidecar.terminate()
    backend.accepted.clear()
    backend.heal()
    return history, pending


@pytest.mark.parametrize("table", ["runs", "deliveries", "counters", "chunks"])
def test_one_bad_page_costs_no_pending_run(table, sidecar, backend):
    history, pending = with_history_and_a_backlog(sidecar, backend)
    zero_first_leaf(path := sidecar.data / "journal.db", table)
    damaged = path.read_bytes()
    metrics = sidecar.start().drained()
    assert metrics("last_journal_damage_timestamp_seconds") > 0
    assert metrics.losses() == {}
    # With no record of their delivery, runs are sent again.
    assert sorted(backend.run_ids()) == ids(pending + history * (table == "deliveries"))
    [kept] = sidecar.data.glob("journal.db.damaged-*Z")
    assert kept.read_bytes() == damaged

    unreadable = metrics("journal_unreadable_runs_total")
    assert (0 < unreadable < 1000) if table == "chunks" else unreadable == 0
    assert sidecar.send(history)["duplicates"] == len(history) - unreadable
    assert len(sidecar.get(f"/v1/runs/{history[0]['runId']}")["spans"]) == 4


def test_damage_that_shows_while_it_runs_is_salvaged_with_no_ones_help(new_sidecar):
    sidecar = new_sidecar()
    sidecar.send(runs := some_runs(3))
    sidecar.terminate()
    sidecar.start()
    with closing(sqlite3.connect(path := sidecar.data / "journal.db")) as db:
        [(index,)] = db.execute("SELECT name FROM sqlite_master WHERE name LIKE '%autoindex_runs%'")
    zero_first_leaf(path, index)
    assert sidecar.post(runs).status_code == 503
    assert until(lambda: sidecar.post(runs).json().get("duplicates")) == 3
    assert until(sidecar.metrics)("last_journal_damage_timestamp_seconds") > 0


def test_a_damaged_journal_of_the_first_release(released, new_sidecar, backend):
    sidecar = new_sidecar(backend=backend, start=False)
    command, env = sidecar.command, sidecar.env
    sidecar.command, sidecar.env = [sys.executable, "-m", "runtrace"], env | released.env
    _, pending = with_history_and_a_backlog(sidecar.start(), backend)
    zero_first_leaf(sidecar.data / "journal.db", "runs")
    sidecar.command, sidecar.env = command, env
    assert sidecar.start().drained()("traces_exported_total") == 2000
    assert sorted(backend.run_ids()) == ids(pending)


def test_any_damage_leaves_a_sound_journal_that_balances(sidecar, backend, tmp_path):
    with_history_and_a_backlog(sidecar, backend)
    whole, rng = (sidecar.data / "journal.db").read_bytes(), random.Random(1)
    pages = len(whole) // 4096
    for number in range(16):
        (folder := tmp_path / str(number)).mkdir()
        (path := folder / "journal.db").write_bytes(whole)
        if number % 4 == 0:
            os.truncate(path, rng.randrange(len(whole)))
        for page in rng.sample(range(1, pages + 1), number % 4):
            zero_page(path, page if number != 1 else 1)
        for _ in range(2):
            with closing(Journal(folder, 2**30)) as journal:
                counters, reader = journal.counters, Reader(journal.path)
        failed = sum(each.amount.runs for each in counters.losses())
        went = counters.flow("exported").runs + failed + counters.held("pending").runs
        assert counters.flow("received").runs + counters.flow("retried").runs == went
        kept = list(folder.glob("*damaged-*Z"))
        assert len(kept) <= 1
        for run in reader.runs({}, 2**62, 2000)[::250]:
            # SQLite cannot see damage to the last page of a blob, so only our checksum does.
            with nullcontext() if kept else suppress(Damaged):
                [entry] = reader.tree(run.run_id).entries
                assert run.run_id.encode() in entry.payload.spans


def test_pending_runs_that_cannot_be_read_are_counted(new_sidecar, new_backend):
    sidecar = new_sidecar(backend=new_backend(start=False))
    sidecar.send(bulky_runs(100))
    sidecar.terminate()
    os.truncate(path := sidecar.data / "journal.db", path.stat().st_size - 20 * 4096)
    assert sidecar.start().metrics().losses() == {("failed", "sidecar", "damaged"): 100}
    assert sidecar.send(a_run())["accepted"] == 1


def test_a_newer_journal_is_refused_and_kept(new_sidecar):
    sidecar = new_sidecar()
    sidecar.terminate()
    with closing(sqlite3.connect(path := sidecar.data / "journal.db")) as db:
        db.execute("PRAGMA user_version = 3")
    before = path.read_bytes()
    result = runtrace("serve", *sidecar.arguments())
    assert "has journal format 3, and this release reads up to 2" in result.stderr
    assert (result.returncode, path.read_bytes()) == (1, before)


def test_bit_rot_in_one_batch_fails_only_its_runs(new_sidecar, new_backend):
    backend = new_backend(start=False)
    sidecar = new_sidecar(backend=backend)
    sidecar.send(rotten := some_runs(3)), sidecar.send(some_runs(2))
    sidecar.terminate()
    with closing(sqlite3.connect(sidecar.data / "journal.db")) as db, db:
        [(spans,)] = db.execute("SELECT spans FROM chunks WHERE id = 1")
        db.execute("UPDATE chunks SET spans = ? WHERE id = 1", (spans[:40] + b"rot" + spans[43:],))
    backend.start()
    assert sidecar.start().drained().losses() == {("failed", "sidecar", "damaged"): 3}
    assert len(backend.spans()) == 2
    assert "damaged" in web.get(f"{sidecar.url}/v1/runs/{rotten[0]['runId']}").json()["error"]


@pytest.mark.parametrize("written_by", ["this release", "the first release"])
def test_a_lowered_limit_shrinks_the_file_in_little_memory(written_by, released, new_sidecar):
    sidecar = new_sidecar(start=False)
    command = sidecar.command
    if written_by == "the first release":
        sidecar.command, sidecar.env = [sys.executable, "-m", "runtrace"], released.env
    sidecar.start()
    for _ in range(20):
        sidecar.send(runs := bulky_runs(1500))
    sidecar.terminate()
    sidecar.command, sidecar.env, sidecar.flags = command, {}, ["--max-disk", "80MiB"]
    assert (sidecar.data / "journal.db").stat().st_size > 70 * MIB
    sidecar.start()
    assert sum(file.stat().st_size for file in sidecar.data.iterdir()) < 55 * MIB
    assert peak_memory(sidecar.process) < 90 * MIB
    assert sidecar.send(runs[-1])["duplicates"] == 1


def test_an_outside_reader_stalls_no_commit_and_cannot_fill_the_disk(new_sidecar):
    sidecar = new_sidecar("--max-disk", "16MiB")
    with closing(sqlite3.connect(sidecar.data / "journal.db")) as backup:
        backup.execute("BEGIN")
        backup.execute("SELECT * FROM runs").fetchall()
        taken = 0
        # At five seconds a commit, this would outlast the test's timeout.
        while (response := sidecar.post(bulky_runs(5))).status_code == 200:
            taken += 1
        assert taken > 40
        assert "another program" in response.json()["error"]
        assert sidecar.metrics()("journal_bytes") < 16 * MIB
    until(lambda: sidecar.post(a_run()).status_code == 200)
