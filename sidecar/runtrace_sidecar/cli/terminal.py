"""Keeps users' text from acting on a terminal."""


def plain(text: str) -> str:
    """Escapes, line breaks and direction marks are written out instead of obeyed."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
