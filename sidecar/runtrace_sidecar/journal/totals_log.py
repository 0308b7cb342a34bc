"""Stores the metrics' totals as a snapshot followed by increments, which it does not look into."""

from collections.abc import Callable, Iterator
from contextlib import suppress

from runtrace_sidecar.journal.chunks import Damaged, compress, decompress
from runtrace_sidecar.journal.database import Database


class TotalsLog:
    def __init__(self, database: Database, min_bytes: int) -> None:
        self._db = database.connection
        self._min_bytes = min_bytes
        self._bytes_until_snapshot = 0

    def read(self) -> Iterator[bytes]:
        """For start-up."""
        for (sums,) in self._db.execute("SELECT sums FROM totals ORDER BY id"):
            with suppress(Damaged):  # To Prometheus, totals that fall are a counter's reset.
                yield decompress(sums)

    def append(self, increment: bytes, snapshot: Callable[[], bytes]) -> None:
        """Call inside a transaction. `snapshot` gives the totals before this increment."""
        if self._bytes_until_snapshot <= 0:
            self._db.execute("DELETE FROM totals")
            self._bytes_until_snapshot = max(self._insert(snapshot()), self._min_bytes)
        self._bytes_until_snapshot -= self._insert(increment)

    def _insert(self, sums: bytes) -> int:
        stored = compress(sums)
        self._db.execute("INSERT INTO totals VALUES (NULL, ?)", (stored,))
        return len(stored)
