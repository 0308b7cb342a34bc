"""Commits what has been staged to the journal and the totals together.

Invariant: whoever holds `turn` is the only one to stage or commit, so what staging has read of
the journal is still true at its commit.
"""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from runtrace_sidecar.ingest.staging import Staged
from runtrace_sidecar.journal.journal import Journal
from runtrace_sidecar.journal.ledger import Ledger
from runtrace_sidecar.metrics.totals import Increment, Totals, encode_increments
from runtrace_sidecar.otlp.resource import Resources


class Writer:
    def __init__(self, journal: Journal) -> None:
        self.turn = threading.Lock()
        self.totals = Totals(journal.totals_log.read())
        self._journal = journal
        self._resources = Resources()
        with journal.database.counting() as ledger:
            ledger.service(self._resources.default_service)

    def stage(self, claimed_service: str | None) -> Staged:
        service = self._resources.service(claimed_service)
        with self._journal.database.counting() as ledger:
            label = ledger.service(service)
        return Staged(
            self._journal, service, self.totals.new_tally(label, time.time()), self._resources
        )

    @contextmanager
    def commit(self, staged: list[Staged]) -> Iterator[Ledger]:
        """What the block writes or counts is part of the commit. Raises Unavailable."""
        now = time.time()
        increments = [Increment.of(each.tally, now) for each in staged if each.changes.chunks]
        with self._journal.commit([each.changes for each in staged]) as ledger:
            if increments:
                encoded = encode_increments(increments)
                self._journal.totals_log.append(encoded, self.totals.encode_snapshot)
            yield ledger
        for increment in increments:
            self.totals.merge(increment)
