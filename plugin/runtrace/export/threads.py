"""The plugin's threads, which take no signal and never keep the process alive."""

import queue
import signal
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

from runtrace.v1 import runtrace_pb2 as pb

_SYNCHRONOUS = ("SIGABRT", "SIGBUS", "SIGFPE", "SIGILL", "SIGPROF", "SIGSEGV", "SIGSYS", "SIGTRAP")
_BLOCKED = signal.valid_signals() - {getattr(signal, name, None) for name in _SYNCHRONOUS}


class Channel(Protocol):
    """A way to the sidecar; see `transport.Connection`."""

    def export(self, request: bytes) -> pb.ExportResponse: ...
    def has_hung_up(self) -> bool: ...
    def hang_up(self) -> None: ...
    def close(self) -> None: ...


Job = Callable[[Channel], None]


def new_thread(work: Callable[[], None]) -> threading.Thread:
    maker = threading.get_native_id()

    def run() -> None:
        # Signals are the host's, and it may have SIGPIPE set to kill it. Under gevent this is no
        # thread of its own, and the mask would be the host's.
        if hasattr(signal, "pthread_sigmask") and threading.get_native_id() != maker:
            signal.pthread_sigmask(signal.SIG_BLOCK, _BLOCKED)
        work()

    return threading.Thread(target=run, name="runtrace", daemon=True)


class Callers:
    """Make the calls, which may block. A further thread or channel is used only under load."""

    def __init__(self, channels: list[Channel], after_job: Callable[[], None]) -> None:
        self.channels = channels
        self._after_job = after_job
        self._free = channels.copy()
        self._jobs = queue.SimpleQueue[Callable[[], None] | None]()
        self._threads = 0

    @property
    def busy(self) -> int:
        return len(self.channels) - len(self._free)

    def start(self) -> None:
        """Raises RuntimeError if no thread can be started."""
        if not self._threads:
            self._add_thread()

    def submit(self, job: Job) -> None:
        """Only one thread may call this, and only while a channel is free."""
        channel = self._free.pop()
        if self.busy > self._threads:
            with suppress(RuntimeError):  # The first thread will get to it.
                self._add_thread()
        self._jobs.put(lambda: self._run(job, channel))

    def stop(self) -> None:
        for channel in self.channels:
            channel.hang_up()
            self._jobs.put(None)

    def _add_thread(self) -> None:
        new_thread(self._work).start()
        self._threads += 1

    def _work(self) -> None:
        while job := self._jobs.get():
            job()
        for channel in self._free.copy():
            channel.close()

    def _run(self, job: Job, channel: Channel) -> None:
        try:
            job(channel)
        finally:
            self._free.append(channel)
            self._after_job()
