"""One code each for a context overflow and a rate limit, whichever client or runtime says so."""

import re

CONTEXT_OVERFLOW = "ContextWindowExceeded"
RATE_LIMITED = "RateLimited"
UNKNOWN_TOOL = "UnknownTool"
INVALID_ARGUMENTS = "InvalidArguments"

_OVERFLOW_NAME = re.compile(r"context_?(window|overflow|length_exceeded)", re.IGNORECASE)
_RATE_LIMIT_NAME = re.compile(r"rate_?limit|throttl|too_?many_?requests|^429$", re.IGNORECASE)
# Most providers give an overflow no code of its own, only these words in a refusal.
_OVERFLOW_TEXT = re.compile(
    r"context_length_exceeded|maximum context length|exceeds? (the )?context (window|limit)"
    r"|(prompt|input) is too long|exceeds the maximum number of tokens",
    re.IGNORECASE,
)
_RATE_LIMIT_TEXT = re.compile(r"(status_code|Error code): 429")
_TEXT_CHARS = 2000
_MAX_CAUSES = 5


def well_known(name: str, text: str = "") -> str:
    """The code for an error of this class or provider's code, and with this text, or ""."""
    text = text[:_TEXT_CHARS]
    if _OVERFLOW_NAME.search(name) or _OVERFLOW_TEXT.search(text):
        return CONTEXT_OVERFLOW
    if "insufficient_quota" in text:  # Also a 429, but no wait will cure it.
        return ""
    return RATE_LIMITED if _RATE_LIMIT_NAME.search(name) or _RATE_LIMIT_TEXT.search(text) else ""


def code_of(error: BaseException) -> str:
    """A well-known code if `error` or what caused it has one, and else the name of its class."""
    cause: BaseException | None = error
    for _ in range(_MAX_CAUSES):
        if cause is None:
            break
        # Clients keep a provider's words in `args`. `str` could run any code of the host's.
        fields = vars(cause)
        is_an_answer = "status_code" in fields or "response" in fields or "body" in fields
        said = (fields.get("code"), *cause.args) if is_an_answer else ()
        words = " ".join(each[:_TEXT_CHARS] for each in said if type(each) is str)
        if code := well_known(type(cause).__name__, words):
            return code
        cause = cause.__cause__
    return type(error).__name__.lstrip("_")
