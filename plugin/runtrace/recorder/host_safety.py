"""Keeps the plugin sound in a host whose signal handlers run, and raise, in the middle of it.

Invariants:
- One re-entrant lock guards all shared state. A finalizer or a handler can end a run at any
  point, so two locks could be taken in either order.
- Nothing logs, or waits for the network, while it holds that lock.
- CPython runs a handler only at a call or at a loop's end. So changes that belong together are
  made with no call between them, and every longer step may be repeated.
- Every `except` that could catch a handler's exception passes it to `reraise_if_hosts`.
"""

import functools
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager
from itertools import pairwise
from types import FrameType

forks = 0
"""How many forks lie between this process and the one that imported us."""
_lock = threading.RLock()
_OUR_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep


def locked() -> AbstractContextManager[object]:
    # In the interpreter's last moments other threads are frozen, perhaps with the lock.
    return threading.RLock() if sys.is_finalizing() else _lock


def wait_unlocked(wait: Callable[[], object]) -> None:
    """A handler that flushes may have interrupted code that holds the lock."""
    lock, depth = _lock, 0
    while _release(lock):
        depth += 1
    try:
        wait()
    finally:
        for _ in range(depth):
            lock.acquire()


def _release(lock: "threading.RLock") -> bool:
    try:
        lock.release()
    except RuntimeError as not_held:
        reraise_if_hosts(not_held)
        return False
    return True


def reraise_if_hosts(error: BaseException) -> None:
    """Raise `error` again if it came from one of the host's signal handlers, as timeouts do."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if any(_is_handler(frame, caller) for caller, frame in pairwise(frames)):
        raise error


def _is_handler(frame: FrameType, caller: FrameType) -> bool:
    """It was given the frame that it interrupted or, having deleted that, is still installed."""
    if frame.f_code.co_filename.startswith(_OUR_FOLDER):
        return False
    for value in list(frame.f_locals.values()):
        if value is caller or (type(value) is tuple and any(each is caller for each in value)):
            return True
    return any(frame.f_code is _code_of(signal.getsignal(each)) for each in range(1, signal.NSIG))


def _code_of(handler: object) -> object:
    while isinstance(handler, functools.partial):
        handler = handler.func
    return getattr(handler, "__code__", None) or getattr(type(handler).__call__, "__code__", None)


def describe(error: BaseException) -> str:
    """Its class and place. Its message might hold content."""
    where = ""
    for frame, line in traceback.walk_tb(error.__traceback__):
        where = f" at {frame.f_code.co_filename}:{line}"
    return type(error).__name__ + where


def _after_fork_in_child() -> None:
    global forks, _lock
    forks += 1
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork_in_child)
