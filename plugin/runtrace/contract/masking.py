"""Masks secrets in content. Plugins and the sidecar both do, before any of it is written down."""

import re
from collections.abc import Callable, Iterable
from typing import Any

MASK = "[REDACTED]"
Redact = Callable[[str], str]

# Each alternative starts only at the edge of a word, so that the time is linear in the text's size.
KEYS = re.compile(
    r"""(?<![\w-])(?:
        (?P<scheme>[Bb]earer\ |BEARER\ )(?=[\w.~+/-]{0,200}[\d._-][\w.~+/-]|[\w.~+/-]{20})
            [\w.~+/-]{8,}=*
      | (?P<header>(?i:authorization)["']?:\ ?["']?(?i:basic|bearer|token)\ )[\w.~+/-]+=*
      | (?P<name>(?i:(?:x-)?api[_-]?key|access_token|client_secret)["']?\ ?[:=]\ ?["']?)
            [\w.~+/-]{12,}
      | sk-[\w-]{16,}                               # OpenAI, Anthropic and others
      | [sr]k_(?:live|test)_\w{16,}                 # Stripe
      | (?:gh[pousr]|github_pat|hf|gsk|npm)_\w{20,} # GitHub, Hugging Face, Groq, npm
      | (?:xox[abeprs]|glpat|xai)-[\w-]{16,}        # Slack, GitLab, xAI
      | (?:AKIA|ASIA)[A-Z0-9]{16}                   # AWS
      | AIza[\w-]{35}                               # Google
      | eyJ[\w-]{8,}+\.[\w-]{8,}+\.[\w-]*           # A JSON Web Token
      | -----BEGIN[A-Z\ ]{0,30}\ PRIVATE\ KEY-----[^-]*(?:-----END[A-Z\ ]{0,42}-----)?
    )""",
    re.VERBOSE | re.ASCII,
)
SECRET_NAME = re.compile(
    r"(?:.{0,40}[_-])?(?:api[_-]?key|authorization|password|secret|(?:access|auth|refresh)_?token)",
    re.IGNORECASE,
)
_NAMED_PATTERNS = {"email": r"(?<![\w.+-])[\w.+-]++@[\w-]++(?:\.[\w-]++)+"}
# The words that give messages their shape. Masking them would keep backends from drawing any.
_SHAPE_KEYS = {"role", "parts", "type", "content", "finish_reason"}
_SHAPE_KEYS |= {"id", "name", "arguments", "response"}
_SHAPE_WORDS = {"system", "user", "assistant", "tool", "text", "reasoning"}
_SHAPE_WORDS |= {"tool_call", "tool_call_response"}


def _mask_key(found: re.Match[str]) -> str:
    return (found["scheme"] or found["header"] or found["name"] or "") + MASK


def redactor(patterns: Iterable[str]) -> Redact | None:
    """Each pattern is `email` or a regular expression. Raises ValueError for any other."""
    compiled = []
    for pattern in patterns:
        try:
            compiled.append(re.compile(_NAMED_PATTERNS.get(pattern, pattern)))
        except re.error as error:
            raise ValueError(f"{pattern!r} is no regular expression: {error}") from None
        if compiled[-1].match(""):
            raise ValueError(f"{pattern!r} matches empty text")

    def redact(text: str) -> str:
        for each in compiled:
            text = each.sub(MASK, text)
        return text

    return redact if compiled else None


def masked(value: Any, redact: Redact | None = None) -> Any:
    """A JSON-like value with keys and tokens masked, and each text put to `redact`.

    It shares with `value` the parts that did not change, which halves the memory of a huge one.
    """
    if isinstance(value, str):
        text = KEYS.sub(_mask_key, value)
        return redact(text) if redact else text
    if isinstance(value, list):
        items = [masked(item, redact) for item in value]
        return value if items == value else items
    if not isinstance(value, dict):
        return value
    copy = {}
    for key, item in value.items():
        if key in ("role", "type") and isinstance(item, str) and item in _SHAPE_WORDS:
            copy[key] = item
        elif key in _SHAPE_KEYS:
            copy[key] = masked(item, redact)
        else:
            is_secret = isinstance(item, str) and SECRET_NAME.fullmatch(key)
            copy[masked(key, redact)] = MASK if is_secret else masked(item, redact)
    return value if copy == value else copy
