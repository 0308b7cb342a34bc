"""`runtrace serve`."""

import functools
import gc
import logging
import os
import resource
import signal
import sys

from runtrace import __version__
from runtrace.contract.logs import logger
from runtrace_sidecar import allocator
from runtrace_sidecar.cli.terminal import plain
from runtrace_sidecar.exporter.backend import Backend, read_backend
from runtrace_sidecar.receivers.grpc_receiver import is_worth_logging
from runtrace_sidecar.server import Sidecar
from runtrace_sidecar.settings import Settings

_FILES = 8192
_RESTART = signal.SIGUSR1


def serve_until_signalled(settings: Settings) -> None:
    to_stderr = logging.StreamHandler()
    to_stderr.addFilter(is_worth_logging)
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", handlers=[to_stderr])
    logger.setLevel(logging.INFO)
    # Blocked in every thread: a handler would not wake this one if another got the signal.
    stops = {signal.SIGTERM, signal.SIGINT, _RESTART}
    signal.pthread_sigmask(signal.SIG_BLOCK, stops)
    _raise_file_limit()
    allocator.keep_buffers_for_reuse()
    backend = read_backend(os.environ, settings.headers_file)
    with Sidecar(settings, backend) as sidecar:
        # A batch makes many short-lived objects and no cycles; collecting among them is waste.
        gc.freeze()
        gc.set_threshold(20_000)
        print(_banner(sidecar, settings, backend), flush=True)
        sidecar.journal.database.on_damage = _ask_for_a_restart
        stop = signal.sigwait(stops)
    if stop == _RESTART:
        logger.warning("starting again, to salvage the journal")
        os.execv(sys.executable, sys.orig_argv)
    pending = sidecar.journal.counters.held("pending").runs
    print(f"stopped; {pending} pending run(s) stay in the journal", file=sys.stderr)


@functools.cache  # Once is enough, and a second signal would reach the next start.
def _ask_for_a_restart() -> None:
    os.kill(os.getpid(), _RESTART)


def _raise_file_limit() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft < _FILES:
        wanted = _FILES if hard == resource.RLIM_INFINITY else min(_FILES, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def _banner(sidecar: Sidecar, settings: Settings, backend: Backend | None) -> str:
    embedded = "stay in the journal (embedded mode); set OTEL_EXPORTER_OTLP_ENDPOINT to export them"
    lines = {
        "gRPC": sidecar.grpc + (" (TLS)" if settings.tls_cert else ""),
        "HTTP": sidecar.url,
        "metrics": sidecar.metrics_url,
        "journal": str(sidecar.journal.path),
        "content": ", ".join(sorted(settings.content)) or "none (metadata only)",
        "traces": f"go to {backend}" if backend else embedded,
    }
    return f"runtrace {__version__}\n" + "\n".join(f"  {k:8} {plain(v)}" for k, v in lines.items())
