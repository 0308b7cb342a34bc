"""Sees every plugin of the process through forks and exits."""

import atexit
import os
import signal
import sys
import threading
import time
from typing import Protocol


class Member(Protocol):
    def after_fork_in_child(self) -> None: ...
    def at_exit(self) -> None: ...


members: list[Member] = []
_watched_pid = 0
_signal_pipe = -1
_HANDLER_SECONDS = 0.2


def _after_fork_in_child() -> None:
    if signal.getsignal(signal.SIGTERM) is _drain_then_die:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if (taken := signal.set_wakeup_fd(-1)) != _signal_pipe:
            signal.set_wakeup_fd(taken)
    for member in members:
        member.after_fork_in_child()


def _at_exit() -> None:
    for member in list(members):
        member.at_exit()


def watch_worker_exit() -> None:
    """A `multiprocessing` worker skips `atexit`, and a pool ends its workers with SIGTERM."""
    global _watched_pid
    process = sys.modules.get("multiprocessing.process")
    if _watched_pid == os.getpid() or not (process and process.parent_process()):
        return
    _watched_pid = os.getpid()
    from multiprocessing.util import Finalize

    Finalize(None, _at_exit, exitpriority=0)
    if (
        process.current_process().daemon
        and threading.current_thread() is threading.main_thread()
        and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
    ):
        _catch_sigterm()


def _catch_sigterm() -> None:
    global _signal_pipe
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    if (taken := signal.set_wakeup_fd(writing, warn_on_full_buffer=False)) != -1:
        signal.set_wakeup_fd(taken)
        return
    _signal_pipe = writing
    signal.signal(signal.SIGTERM, _drain_then_die)
    threading.Thread(target=_stand_in, args=[reading], name="runtrace", daemon=True).start()


def _drain_then_die(number: int, frame: object) -> None:
    signal.signal(number, signal.SIG_DFL)
    try:
        _at_exit()
    finally:
        signal.raise_signal(number)


def _stand_in(signals: int) -> None:
    """A handler cannot run while the main thread is stuck in native code. The worker must end."""
    while numbers := os.read(signals, 64):
        if signal.SIGTERM in numbers:
            time.sleep(_HANDLER_SECONDS)
            if signal.getsignal(signal.SIGTERM) is _drain_then_die:
                try:
                    _at_exit()
                finally:
                    os.kill(os.getpid(), signal.SIGKILL)


atexit.register(_at_exit)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork_in_child)
