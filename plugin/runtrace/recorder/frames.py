"""The two things that only bytecode can do. Both fail safe on a Python that we have not tested."""

import sys
from collections.abc import Callable
from opcode import opmap
from types import FrameType
from typing import TypeVar

F = TypeVar("F", bound=Callable[..., object])

KNOWS_BYTECODE = sys.implementation.name == "cpython" and sys.version_info < (3, 16)
_RESUME = opmap.get("RESUME")
_INSTRUCTION_BYTES = 2
_REASON_MASK = 3
_AFTER_YIELD, _AFTER_YIELD_FROM = 1, 2


def is_working(generator: FrameType) -> bool:
    """Whether it is running or at an `await`, rather than at a `yield`.

    Only the bytecode can tell: a `with` block gets its frame but not its generator, and a frame
    has no public state. On a Python that we have not tested the answer is always False. A block
    in a generator then encloses only what it calls directly, and never its consumer's work.
    """
    if not KNOWS_BYTECODE:
        return False
    # A suspended frame stands at (3.13) or just before a RESUME, whose argument says why.
    code, at = generator.f_code.co_code, generator.f_lasti
    if code[at] != _RESUME:
        at += _INSTRUCTION_BYTES
    if at >= len(code) or code[at] != _RESUME:
        return True
    return code[at + 1] & _REASON_MASK not in (_AFTER_YIELD, _AFTER_YIELD_FROM)


def reaches_its_try(function: F) -> F:
    """Keep signal handlers from running between a call and the `try` that opens the function.

    CPython runs them at a function's first instruction, which no `try` covers. An exception there
    would skip an `__exit__`, and leave its run open and the parent of all later ones. It does not
    run them at the same instruction after a `yield from`, so we mark it as that. On a Python that
    we have not tested, the function stays as it is.
    """
    code = bytearray(function.__code__.co_code)
    if KNOWS_BYTECODE and code[0] == _RESUME and code[1] == 0:
        code[1] = _AFTER_YIELD_FROM
        function.__code__ = function.__code__.replace(co_code=bytes(code))
    return function
