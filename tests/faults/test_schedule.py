"""The exporter on a real journal, with a clock and a backend that the test controls."""

import json
import random
from collections import Counter
from contextlib import closing
from types import SimpleNamespace

import pytest

from runtrace.contract.policy import Policy
from runtrace_sidecar.exporter.exporter import Exporter
from runtrace_sidecar.exporter.outcomes import Cause, Refusal
from runtrace_sidecar.ingest.pipeline import Ingest
from runtrace_sidecar.ingest.requests import JSON, Request
from runtrace_sidecar.journal.journal import Journal
from runtrace_sidecar.journal.reader import Reader
from tests.support.otlp import spans_in
from tests.support.runs import bulky_runs, some_runs

MIB = 2**20


class Rig:
    def __init__(self, journal, ingest):
        self.journal, self._ingest = journal, ingest
        self.now, self.requests, self.delivered = 0, 0, Counter()
        self.answer = lambda body: None
        self._exporter = Exporter(journal, SimpleNamespace(send=self._send), lambda send: send())

    def _send(self, body):
        self.requests += 1
        if cause := self.answer(body):
            return Refusal(cause)
        self.delivered.update(span.run_id for span in spans_in(body) if span.run_id)
        return None

    def post(self, runs):
        records = [json.dumps(run).encode() for run in runs]
        self._ingest.submit(Request("s", None, None, lambda: records, JSON)).result()

    def wait(self, seconds):
        """Each request takes 10 ms."""
        end = self.now + seconds
        while self.now < end:
            is_busy = self._exporter.send_due(self.now)
            self.now += 0.01 if is_busy else 0.1
            self._exporter.take_answers(self.now)

    def held(self, state):
        return self.journal.counters.held(state).runs


@pytest.fixture
def rig(tmp_path):
    with (
        closing(Journal(tmp_path, 8 * MIB)) as journal,
        closing(Ingest(journal, Policy())) as ingest,
    ):
        yield Rig(journal, ingest)


def test_bad_data_to_everything_draws_few_requests_and_costs_no_room(rig):
    rig.answer = lambda body: Cause.BAD_DATA if spans_in(body) else None
    rig.post(some_runs(1000))
    before = rig.journal.counters.held("pending")
    rig.wait(60)
    assert rig.requests < 60
    assert rig.journal.counters.held("pending") == before
    rig.answer = lambda body: None
    rig.wait(10)
    assert rig.held("exported") == len(rig.delivered) == rig.delivered.total() == 1000


@pytest.mark.parametrize("bad", [1, 100])
def test_bad_runs_fail_even_when_there_are_no_others(bad, rig):
    rig.answer = lambda body: Cause.BAD_DATA if b"poison" in body else None
    rig.post(some_runs(bad, agentName="poison"))
    rig.wait(15)
    assert (rig.held("failed"), rig.held("pending")) == (bad, 0)


@pytest.mark.parametrize("seed", range(6))
def test_outages_at_any_moment_fail_no_good_run_and_strand_none(seed, rig):
    rng, runs = random.Random(seed), []
    faults = {b"poison": Cause.BAD_DATA, b"stuck": Cause.BUSY}

    def by_content(body):
        return next((cause for word, cause in faults.items() if word in body), None)

    for _ in range(30):
        names = rng.choices(["good", "poison", "stuck"], [50, 1, 1], k=rng.randrange(1, 30))
        rig.post(some := [some_runs(1, agentName=name)[0] for name in names])
        runs += some
        outage = rng.choice([Cause.BAD_DATA, Cause.UNAUTHORIZED, Cause.ERROR])
        rig.answer = rng.choice([by_content, lambda body, outage=outage: outage])
        rig.wait(rng.choice([0.05, 0.3, 3]))
    rig.answer = by_content
    rig.wait(60)
    assert rig.delivered == Counter(run["runId"] for run in runs if run["agentName"] == "good")
    faults.pop(b"stuck")
    rig.wait(60)
    assert rig.held("failed") == sum(run["agentName"] == "poison" for run in runs)
    assert rig.held("pending") == 0


def test_runs_that_are_set_aside_do_not_keep_their_neighbours_on_disk(rig):
    rig.answer = lambda body: Cause.BUSY if b"stuck" in body else None
    for _ in range(30):
        rig.post(bulky_runs(1, agentName="stuck") + bulky_runs(99))
        rig.wait(2)
    assert Reader(rig.journal.path).set_aside().runs == 30
    rig.answer = lambda body: None
    rig.wait(40)
    assert len(rig.delivered) == rig.delivered.total() == 3000
