"""Divides --max-disk so that the database and its write-ahead log together stay under it."""

from runtrace.contract.limits import MIB
from runtrace_sidecar.journal.schema import PAGE_SIZE

ROW_OVERHEAD = 110


class Budget:
    def __init__(self, max_disk: int) -> None:
        self.max_disk = max_disk
        self.request = min(max_disk // 8, 64 * MIB)
        """The most that one request may add, before compression."""
        self.group = min(self.request // 4, 4 * MIB)
        """Past this, no further request joins a commit."""
        self.checkpoint = min(max_disk // 64, 8 * MIB)
        """The size at which the log is folded into the database."""
        # The log holds up to two checkpoints' worth, one commit, and the index pages it touches.
        self.capacity = max_disk - min(max_disk * 3 // 8, 256 * MIB)
        """The most that the database may hold."""
        self.remembered = min(self.capacity // 2000, 50_000)
        """How many clients' counts, and how many lost runs, are remembered."""
        self.totals_log = min(self.capacity // 100, MIB)
        """The size at which the totals' increments are folded into a snapshot."""


def room_for_blob(size: int) -> int:
    """What does not fill a page shares one with as many of its like as fit."""
    pages, rest = divmod(size + 16, PAGE_SIZE - 4)
    return pages * PAGE_SIZE + PAGE_SIZE // (PAGE_SIZE // max(rest, 1)) + ROW_OVERHEAD
