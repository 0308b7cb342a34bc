"""The error that a command shows as one line, with no traceback."""


class UserError(Exception):
    """Names the cause and, where there is one, the cure. Never holds a secret."""
