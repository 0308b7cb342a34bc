"""How a name that a user chose becomes a metric label."""

OVERFLOW = "__overflow__"
MAX_LABEL_CHARS = 128
IDLE_SECONDS = 900
"""A series or service that has been idle this long makes way for a new one, if it must."""


def label(name: str | None) -> str:
    """Cut short, and with no control characters, which some scrapers refuse."""
    name = (name or "")[:MAX_LABEL_CHARS]
    return name if name.isprintable() else "".join(c if c.isprintable() else "\ufffd" for c in name)
