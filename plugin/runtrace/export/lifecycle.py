"""Shares exporters between the plugins of a process, and sees them through forks and the exit.

No run's safety rests on an exit hook, since the spool has it. The hook only delivers it sooner.
"""

import atexit
import os
import sys
from time import monotonic

from runtrace.export.exporter import GOODBYE_SECONDS, SWEEP_SECONDS, Exporter, Settings
from runtrace.export.transport import Connection
from runtrace.recorder.host_safety import locked

_FEW_EXPORTERS = 8
_PATIENCE_SECONDS, _PATIENCE_IF_SPOOLED_SECONDS = 2, 1
"""How long the exit waits for the sidecar's next answer."""
_EXIT_SECONDS, _EXIT_IF_SWEPT_SECONDS = 10, 2

_exporters: dict[Settings, Exporter] = {}
_watches_worker_exit = False


def join(settings: Settings, user: object) -> Exporter:
    """The exporter for these settings. It stays until `user` is removed or collected."""
    with locked():
        for key in [key for key, each in _exporters.items() if each.queue.is_closed]:
            del _exporters[key]
        if settings not in _exporters:
            _exporters[settings] = Exporter(
                settings, lambda: Connection(settings.target), _is_crowded
            )
        _exporters[settings].add_user(user)
        return _exporters[settings]


def _is_crowded() -> bool:
    return len(_exporters) > _FEW_EXPORTERS


def watch_worker_exit() -> None:
    """A `multiprocessing` worker skips `atexit`, and has finalizers instead."""
    global _watches_worker_exit
    process = sys.modules.get("multiprocessing.process")
    if not _watches_worker_exit and process and process.parent_process():
        from multiprocessing.util import Finalize

        _watches_worker_exit = True
        Finalize(None, _at_exit, exitpriority=0)


def _at_exit() -> None:
    """All exporters work at the same time, against the same deadlines."""
    exporters = list(_exporters.values())
    for exporter in exporters:
        exporter.open_runs.abandon()
    started_at = monotonic()
    try:
        for exporter in exporters:
            exporter.hurry()
        for exporter in exporters:
            _drain(exporter, started_at)
            exporter.sweep(started_at + SWEEP_SECONDS)
    finally:  # An impatient Ctrl-C must not keep losses from being counted.
        for exporter in exporters:
            exporter.begin_closing()
    deadline = monotonic() + GOODBYE_SECONDS
    for exporter in exporters:
        exporter.finish_closing(deadline)


def _drain(exporter: Exporter, started_at: float) -> None:
    """Wait while runs get through. For what is safe on disk, one refusal ends the wait."""
    delivery = exporter.delivery
    with locked():
        is_delivered = exporter.delivered(None)
        is_safe = exporter.queue.is_safe() and delivery.save_losses()
    patience = _PATIENCE_IF_SPOOLED_SECONDS if is_safe else _PATIENCE_SECONDS
    limit = _EXIT_IF_SWEPT_SECONDS if is_safe and delivery.is_swept else _EXIT_SECONDS

    def deadline() -> float:
        return min(max(started_at, delivery.answered_at) + patience, started_at + limit)

    def is_over() -> bool:
        return is_delivered() or (is_safe and delivery.refused_at > started_at)

    while not exporter.wait_until(is_over, deadline()) and monotonic() < deadline():
        pass


def _after_fork_in_child() -> None:
    global _watches_worker_exit
    _watches_worker_exit = False
    for exporter in _exporters.values():
        exporter.leave_to_parent_process()
    _exporters.clear()


atexit.register(_at_exit)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork_in_child)
