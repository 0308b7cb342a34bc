"""Tells whether a generator stands at a `yield`."""

import sys
from opcode import opmap
from types import FrameType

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
