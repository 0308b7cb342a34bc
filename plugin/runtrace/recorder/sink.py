"""The recorder's only way out, so that it depends on no queue."""

from typing import TYPE_CHECKING, NamedTuple, Protocol

from runtrace.contract.masking import Redact
from runtrace.recorder.known_policy import KnownPolicy

if TYPE_CHECKING:
    from runtrace.recorder.spans import Run


class Deployment(NamedTuple):
    version: str = ""
    environment: str = ""


class Sink(Protocol):
    """What runs need of their plugin."""

    content: frozenset[str]
    enabled: bool
    redact: Redact | None
    deployment: Deployment

    @property
    def known_policy(self) -> KnownPolicy: ...

    def send(self, run: "Run") -> None:
        """Send what has ended, of the run and its spans."""

    def follow(self, run: "Run") -> None:
        """It has something to send soon, though it may have ended."""

    def fault(self, error: Exception) -> None:
        """Count an error of ours. Raises it again if it is the host's."""
