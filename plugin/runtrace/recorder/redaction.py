"""Runs the host's own `redact` function, which must never let content through by failing."""

from collections.abc import Callable
from contextvars import ContextVar

from runtrace.contract.limits import MAX_CONTENT_BYTES
from runtrace.contract.masking import MASK, Redact
from runtrace.recorder.values import text

_is_redacting = ContextVar("runtrace_redacting", default=False)


def failing_closed(redact: Redact, fault: Callable[[Exception], None]) -> Redact:
    def safe(given: str) -> str:
        if _is_redacting.get():  # It has called something that is traced, such as a model.
            return MASK
        token = _is_redacting.set(True)
        try:
            return text(redact(given), MAX_CONTENT_BYTES)
        except Exception as error:
            fault(error)
            return MASK
        finally:
            _is_redacting.reset(token)

    return safe
