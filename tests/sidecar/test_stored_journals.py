"""A journal of each released format opens whole. The stored files are never regenerated."""

import gzip
import shutil
import sqlite3
import sys
from contextlib import closing
from itertools import count

import pytest

from runtrace_sidecar.journal.journal import Journal
from runtrace_sidecar.journal.reader import Reader
from tests.support.backend import Reply
from tests.support.expected import assert_right_trees
from tests.support.runs import ROOT, bulky_runs, recorded
from tests.support.sidecar import run, runtrace
from tests.support.waiting import until

MIB = 2**20
RELEASED_FORMATS = [1]


def stored_journal(folder, version):
    folder.mkdir()
    stored = (ROOT / "tests/journals" / f"format-{version}.db.gz").read_bytes()
    (folder / "journal.db").write_bytes(gzip.decompress(stored))
    return folder


@pytest.mark.parametrize("version", RELEASED_FORMATS)
def test_runs_in_every_state_and_the_counters_survive(version, new_sidecar, new_backend):
    backend = new_backend(start=False)
    sidecar = new_sidecar(start=False)
    stored_journal(sidecar.data, version)
    states = {
        "local": recorded("team-handoff"),
        "exported": recorded("agent-tools"),
        "failed": recorded("agent-cost"),
        "pending": recorded("compaction"),
    }
    sidecar.start()
    for state, runs in states.items():
        listed = sidecar.get("/v1/runs", delivery=state)["runs"]
        assert [row["runId"] for row in listed] == [each["runId"] for each in reversed(runs)]
    assert sidecar.metrics()("spans_pending") == sum(1 + len(r["spans"]) for r in states["pending"])

    assert sidecar.send(states["exported"])["duplicates"] == len(states["exported"])
    sidecar.kill()
    sidecar.env = backend.start().env
    # What failed for the backend's own state goes by itself.
    sidecar.start().drained()
    assert_right_trees(states["failed"] + states["pending"], backend.spans())
    assert runtrace("retry", "--all", "--to", sidecar.url).returncode == 0
    assert sidecar.drained().losses() == {
        ("failed", "sidecar", "backend_unauthorized"): len(states["failed"]),
        ("dropped", "plugin", "queue_full"): 3,
    }
    assert_right_trees(states["local"] + states["failed"] + states["pending"], backend.spans())


# Opens one copy of the journal after another, each in a child that is killed one statement later.
KILLED_AT_EACH_STATEMENT = """
import itertools, os, shutil, signal, sqlite3, sys
from pathlib import Path
from runtrace_sidecar.journal.journal import Journal

original, connect = Path(sys.argv[1]), sqlite3.connect
for last in itertools.count():
    folder = shutil.copytree(original, original.with_name(str(last)))
    if not os.fork():
        seen = itertools.count()
        def watched(*arguments, **options):
            db = connect(*arguments, **options)
            db.set_trace_callback(lambda _: next(seen) == last and signal.raise_signal(9))
            return db
        sqlite3.connect = watched
        Journal(folder, 2**30)
        os._exit(0)
    if os.wait()[1] != signal.SIGKILL:
        print(last)
        break
"""


@pytest.mark.parametrize("version", RELEASED_FORMATS)
def test_a_migration_may_be_killed_at_any_statement(version, tmp_path):
    def contents(folder):
        with closing(Journal(folder, 2**30)) as journal:
            reader = Reader(journal.path)
            runs = reader.runs({}, 2**62, 100)
            return journal.counters.values, [reader.tree(each.run_id) for each in runs]

    original = stored_journal(tmp_path / "original", version)
    result = run([sys.executable, "-c", KILLED_AT_EACH_STATEMENT, original], check=True)
    whole = contents(original)
    assert int(result.stdout) > 50
    assert len(whole[1]) == 7
    for killed_at in range(int(result.stdout)):
        assert contents(tmp_path / str(killed_at)) == whole


def test_a_journal_that_the_first_release_filled_keeps_all_and_stays_in_its_limit(
    released, new_sidecar, backend, tmp_path
):
    sidecar = new_sidecar("--max-disk", "8MiB", backend=backend, start=False)
    command, env = sidecar.command, sidecar.env
    sidecar.command, sidecar.env = [sys.executable, "-m", "runtrace"], env | released.env
    backend.behaviour = lambda body: Reply(400 if b"poison" in body else 503)
    sidecar.start().send(bulky_runs(1, agentName="poison"))
    until(lambda: sidecar.get("/v1/status")["counters"]["failed"])
    pending = []
    # Small batches, so that the migration takes many steps.
    for size in count():
        if sidecar.post(runs := bulky_runs(1 + size % 5)).status_code == 503:
            break
        pending += runs
    before = sidecar.get("/v1/status")["counters"]
    sidecar.kill()
    shutil.copytree(sidecar.data, tmp_path / "before")

    sidecar.command, sidecar.env = command, env
    after = sidecar.start().get("/v1/status")["counters"]
    assert before.items() <= after.items()
    assert sidecar.metrics()("journal_bytes") <= 8 * MIB
    with closing(sqlite3.connect(tmp_path / "before/journal.db")) as db:
        assert db.execute("PRAGMA user_version").fetchall() == [(1,)]
    backend.heal()
    sidecar.drained()
    assert set(backend.run_ids()) >= {each["runId"] for each in pending}
    assert sidecar.send(runs)["accepted"] == len(runs)
