"""What a plugin knows of its sidecar's content policy.

Invariants:
- `policy` is the last one that the sidecar stated, and metadata only until it has stated one.
  Nothing that it withholds or masks goes to disk.
- It is certain from an answer until contact is lost, since the next sidecar may have another.
- What it withholds is left out at once while it is certain. Otherwise that waits in memory, within
  a fixed room, for the sidecar to judge.
"""

from collections.abc import Callable
from time import monotonic

from runtrace.contract.policy import Policy
from runtrace.v1 import runtrace_pb2 as pb

METADATA_ONLY = Policy()
_CHECK_SECONDS = 0.1
_LARGEST_SHARE = 1 / 8
"""Of the room that is left, so that large values cannot crowd out the small ones."""


class KnownPolicy:
    def __init__(self, room: int, has_hung_up: Callable[[], bool], ask: Callable[[], None]) -> None:
        self.policy = METADATA_ONLY
        self._whole_room = self._room = room
        self._has_hung_up = has_hung_up
        self._ask = ask
        self._is_certain = False
        self._check_at = 0.0

    def hear(self, response: pb.ExportResponse) -> None:
        self._room = self._whole_room
        self._is_certain = response.HasField("policy")
        content, allowed = set(response.policy.content), set(response.policy.attributes)
        redact, old = tuple(response.policy.redact), self.policy
        if content != old.content or allowed != old.allowed or redact != old.redact:
            try:
                self.policy = Policy(content, allowed, redact)
            except ValueError:  # A pattern that only the sidecar's Python can read.
                self.policy, self._is_certain = METADATA_ONLY, False

    def assume(self, policy: Policy) -> None:
        """What the parent process was told, until this one is."""
        if self.policy is METADATA_ONLY and not self._is_certain:
            self.policy = policy

    def doubt(self) -> None:
        self._is_certain = False

    def is_certain(self) -> bool:
        # An idle plugin would otherwise learn of a restart only with its next heartbeat.
        if self._is_certain and (now := monotonic()) >= self._check_at:
            self._check_at = now + _CHECK_SECONDS
            if self._has_hung_up():
                self.doubt()
        return self._is_certain

    def may_hold(self, size: int) -> bool:
        """Take room for this many bytes that the policy withholds, if they should wait."""
        if self.is_certain():
            return False
        self._ask()
        if size > self._room * _LARGEST_SHARE:
            return False
        self._room -= max(size, 1)
        return True
