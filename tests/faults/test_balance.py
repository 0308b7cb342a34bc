"""Random operations and failures on a real queue, journal and sender, checked against a model.

Only the two networks are stand-ins, so that each failure lands exactly where the test says.
"""

import shutil
import tempfile
import threading
from collections import Counter
from contextlib import suppress
from itertools import count
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

from runtrace import Plugin
from runtrace.contract.policy import Policy
from runtrace.contract.refusals import Unavailable
from runtrace.v1 import runtrace_pb2 as pb
from runtrace_sidecar.exporter.exporter import Exporter
from runtrace_sidecar.exporter.outcomes import Cause, Refusal
from runtrace_sidecar.ingest.pipeline import Ingest
from runtrace_sidecar.journal.journal import Journal
from runtrace_sidecar.receivers.grpc_receiver import answer, read_request
from tests.support.otlp import spans_in

MAX_QUEUED = 6


class Pipeline(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder = Path(tempfile.mkdtemp())
        self.numbers = count()
        self.offered = self.now = 0
        self.queued = {}
        self.delivered = Counter()
        self.backend = None
        self.network = "down"
        # Held while the test looks or restarts, so that no call is halfway through.
        self.still = threading.Lock()
        self.open_sidecar()
        with mock.patch("runtrace.export.lifecycle.Connection") as connection:
            connection.return_value.export = self.call_sidecar
            self.plugin = Plugin(service="s", spool_dir=self.folder / "s", max_queued=MAX_QUEUED)

    def open_sidecar(self):
        self.journal = Journal(self.folder, 2**26)
        self.ingest = Ingest(self.journal, Policy())
        self.exporter = Exporter(
            self.journal, SimpleNamespace(send=self.call_backend), spawn=lambda send: send()
        )

    def call_sidecar(self, request):
        with self.still:
            if self.network == "down":
                raise Unavailable
            response = answer(self.ingest, self.ingest.submit(read_request(request)).result())
            if self.network == "loses replies":
                raise Unavailable
            return response

    def call_backend(self, request):
        spans = spans_in(request)
        if self.backend:
            return Refusal(self.backend)
        if any("poison" in span.name for span in spans):
            return Refusal(Cause.BAD_DATA)
        self.delivered.update(span.run_id for span in spans if span.run_id)
        return None

    def disk(self, works):
        with self.still, self.journal.database.reading() as db:
            db.execute(f"PRAGMA query_only = {not works}")

    @rule(kinds=st.lists(st.sampled_from(["good", "good", "poison", "invalid"]), max_size=8))
    def end_runs(self, kinds):
        for kind in kinds:
            run_id, dropped = str(next(self.numbers)), self.plugin.stats().dropped
            run = pb.RunTrace(run_id=run_id, name=kind, status=pb.STATUS_COMPLETED, ended_at=2)
            run.started_at = 0 if kind == "invalid" else 1
            self.plugin.export(run)
            self.offered += 1
            if self.plugin.stats().dropped == dropped:
                self.queued[run_id] = kind

    @rule(network=st.sampled_from(["up", "down", "loses replies"]))
    def flush(self, network):
        self.network = network
        self.plugin.flush(0.01)

    @rule(backend=st.none() | st.sampled_from(list(Cause)))
    def send(self, backend):
        self.backend = backend
        self.step()

    def step(self):
        """Long enough after the last for any pause to be over."""
        self.now += 100
        self.exporter.send_due(self.now)
        self.exporter.take_answers(self.now)

    @rule(works=st.booleans())
    def break_or_mend_the_disk(self, works):
        self.disk(works)

    @rule(everything=st.booleans())
    def retry(self, everything):
        with suppress(Unavailable):
            self.journal.deliveries.retry(everything=everything)

    @rule()
    def restart(self):
        self.disk(works=True)
        with self.still:
            self.ingest.close()
            self.journal.close()
            before = self.counters()
            self.open_sidecar()
            assert self.counters() == before

    def counters(self):
        ledger = self.journal.counters
        found = Counter(
            {name: ledger.flow(name).runs for name in ("received", "retried", "exported")}
        )
        found.update({f"holds {state}": ledger.held(state).runs for state in ("pending", "failed")})
        for each in ledger.losses():
            found[each.kind.outcome, each.kind.stage] += each.amount.runs
        return found

    @invariant()
    def balances(self):
        stats, seen = self.plugin.stats(), self.counters()
        assert (
            self.offered
            == stats.exported + stats.failed + stats.dropped + stats.queued + stats.active
        )
        assert 0 <= stats.queued + stats.active <= MAX_QUEUED
        went = seen["exported"] + seen["failed", "sidecar"] + seen["holds pending"]
        assert seen["received"] + seen["retried"] == went
        assert stats.exported + stats.failed <= seen["received"] <= len(self.queued)
        assert seen["dropped", "plugin"] <= self.plugin.stats().dropped
        assert seen["exported"] == self.delivered.total() == len(self.delivered)

    def teardown(self):
        """Once all is mended, every good run has arrived once and every other is counted."""
        self.disk(works=True)
        self.network, self.backend = "up", None
        self.plugin.flush(20)
        self.journal.deliveries.retry(everything=True)
        for _ in range(500):
            if self.journal.counters.held("pending").spans:
                self.step()
        self.balances()
        seen, kinds = self.counters(), Counter(self.queued.values())
        assert set(self.delivered) == {run for run, kind in self.queued.items() if kind == "good"}
        assert seen["received"] == len(self.queued)
        assert seen["holds failed"] == kinds["poison"]
        assert self.plugin.stats().failed == kinds["invalid"]
        assert seen["dropped", "plugin"] == self.offered - len(self.queued)
        self.plugin.shutdown(0)
        assert not list(self.folder.rglob("*.pb"))
        self.ingest.close()
        self.journal.close()
        shutil.rmtree(self.folder)


TestPipeline = Pipeline.TestCase
TestPipeline.settings = settings(max_examples=40, stateful_step_count=30)
