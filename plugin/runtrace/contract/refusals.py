"""The ways in which a run or a request is refused or lost. No message holds a record's value."""

from typing import NamedTuple

from runtrace.contract.limits import MAX_NAME_CHARS, MAX_REQUEST_RUNS, MAX_RUN_SPANS, MAX_VALUES

TOO_MANY_RUNS = f"a request may hold at most {MAX_REQUEST_RUNS:,} runs"
TOO_MANY_VALUES = f"a request may hold at most {MAX_VALUES:,} values"
TOO_MANY_SPANS = f"a run may have at most {MAX_RUN_SPANS:,} spans"


class LossKind(NamedTuple):
    outcome: str
    stage: str
    reason: str


# The closed list. docs/metrics.md explains each.
REPORTED_LOSSES = (
    LossKind("dropped", "runtime", "queue_full"),
    LossKind("failed", "runtime", "export_error"),
    LossKind("dropped", "plugin", "queue_full"),
    LossKind("dropped", "plugin", "shutdown"),
    LossKind("failed", "plugin", "invalid"),
    LossKind("failed", "plugin", "too_large"),
    LossKind("dropped", "spool", "expired"),
    LossKind("dropped", "spool", "cut_short"),
)
LOSSES = (
    *REPORTED_LOSSES,
    LossKind("failed", "sidecar", "invalid"),
    LossKind("failed", "sidecar", "too_large"),
    LossKind("failed", "sidecar", "conflict"),
    LossKind("failed", "sidecar", "backend_rejected"),
    LossKind("failed", "sidecar", "backend_partial"),
    LossKind("failed", "sidecar", "damaged"),
    LossKind("evicted", "sidecar", "disk_full"),
)


class BadRecord(Exception):
    """One run is refused for what it is. The rest of its batch goes on."""

    def __init__(self, path: str, message: str, reason: str = "invalid", run_id: str = "") -> None:
        super().__init__(f"{path}: {message}" if path else message)
        self.path = path
        self.message = message
        self.reason = reason
        self.run_id = run_id[:MAX_NAME_CHARS]


class Refused(Exception):
    """A whole request is refused, and the client is told so."""

    reason: str


class Malformed(Refused):
    reason = "malformed"


class TooLarge(Refused):
    """The client should split the request."""

    reason = "too_large"


class Unavailable(Refused):
    """The client should send the same request again later."""

    reason = "unavailable"


class Unauthorized(Refused):
    reason = "unauthorized"


class Forbidden(Refused):
    reason = "forbidden"
