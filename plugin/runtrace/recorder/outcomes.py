"""How work ends."""

from typing import Literal

from runtrace.contract.codes import code_of

Status = Literal["completed", "failed", "cancelled", "paused"]


def outcome_of(error: BaseException) -> tuple[Status, str]:
    """The status and code of work that `error` ended."""
    name = type(error).__name__
    if isinstance(error, SystemExit):
        return ("failed", name) if error.code else ("completed", "")
    failed = isinstance(error, Exception | BaseExceptionGroup) and name != "CancelledError"
    return ("failed", code_of(error)) if failed else ("cancelled", "")
