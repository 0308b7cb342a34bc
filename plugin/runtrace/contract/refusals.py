"""The ways in which a run or a request is refused or lost. No message holds a record's value."""

from runtrace.contract.limits import MAX_NAME_CHARS, MAX_REQUEST_RUNS, MAX_RUN_SPANS

TOO_MANY_RUNS = f"a request may hold at most {MAX_REQUEST_RUNS:,} runs"
TOO_MANY_SPANS = f"a run may have at most {MAX_RUN_SPANS:,} spans"

# The closed list of (outcome, stage, reason). docs/metrics.md explains each.
REPORTED_LOSSES = (
    ("dropped", "runtime", "queue_full"),
    ("failed", "runtime", "export_error"),
    ("dropped", "plugin", "queue_full"),
    ("dropped", "plugin", "shutdown"),
    ("failed", "plugin", "invalid"),
    ("failed", "plugin", "too_large"),
    ("dropped", "spool", "expired"),
    ("dropped", "spool", "cut_short"),
)
LOSSES = (
    *REPORTED_LOSSES,
    ("failed", "sidecar", "invalid"),
    ("failed", "sidecar", "too_large"),
    ("failed", "sidecar", "conflict"),
    ("failed", "sidecar", "backend_rejected"),
    ("failed", "sidecar", "backend_partial"),
    ("failed", "sidecar", "backend_unauthorized"),
    ("failed", "sidecar", "backend_error"),
    ("failed", "sidecar", "damaged"),
    ("evicted", "sidecar", "disk_full"),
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
