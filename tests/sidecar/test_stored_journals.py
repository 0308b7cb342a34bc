"""A journal of each released format opens whole. The files are never regenerated."""

import gzip

import pytest

from runtrace_sidecar.journal.schema import FORMAT_VERSION
from tests.support.expected import assert_right_trees
from tests.support.runs import ROOT, recorded
from tests.support.sidecar import runtrace


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_runs_in_every_state_and_the_counters_survive(version, new_sidecar, backend):
    sidecar = new_sidecar(backend=backend, start=False)
    sidecar.data.mkdir()
    stored = (ROOT / "tests/journals" / f"format-{version}.db.gz").read_bytes()
    (sidecar.data / "journal.db").write_bytes(gzip.decompress(stored))
    local, exported, failed, pending = map(
        recorded, ("team-handoff", "agent-tools", "agent-cost", "compaction")
    )

    assert sidecar.start().send(exported)["duplicates"] == len(exported)
    assert runtrace("retry", "--all", "--to", sidecar.url).returncode == 0
    assert sidecar.drained().losses() == {
        ("failed", "sidecar", "backend_unauthorized"): len(failed),
        ("dropped", "plugin", "queue_full"): 3,
    }
    assert_right_trees(local + failed + pending, backend.spans())
