"""Assembles the sidecar, and takes it down in the order that loses nothing."""

import asyncio
import resource
import socket
from contextlib import AbstractAsyncContextManager, ExitStack
from typing import Any, Self, TypeVar

from anyio.from_thread import start_blocking_portal

from runtrace.contract.logs import ThrottledLog
from runtrace.contract.policy import Policy
from runtrace.contract.refusals import Refused
from runtrace_sidecar.api.page import page_routes
from runtrace_sidecar.api.probes import probes_app
from runtrace_sidecar.api.read_api import ReadApi
from runtrace_sidecar.errors import UserError
from runtrace_sidecar.exporter.backend import Backend
from runtrace_sidecar.exporter.exporter import Exporter, connect
from runtrace_sidecar.ingest.pipeline import Ingest
from runtrace_sidecar.ingest.spool_folders import SpoolFolders
from runtrace_sidecar.ingest.sweeper import Sweeper
from runtrace_sidecar.ingest.upkeep import Upkeep
from runtrace_sidecar.journal.journal import Journal
from runtrace_sidecar.metrics.collector import SidecarCollector
from runtrace_sidecar.query.overview import Overview
from runtrace_sidecar.receivers import grpc_receiver, web_server
from runtrace_sidecar.receivers.access import Access
from runtrace_sidecar.receivers.grpc_receiver import check_unix_socket_is_free
from runtrace_sidecar.receivers.http_receiver import HttpReceiver
from runtrace_sidecar.receivers.uploads import Uploads
from runtrace_sidecar.receivers.web_server import Tls
from runtrace_sidecar.settings import Address, Settings

T = TypeVar("T")

_MAX_SCRAPERS = 64
_DRAIN_SECONDS = 5


def listen(flag: str, address: Address) -> socket.socket:
    family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
    try:
        listener = socket.create_server((address.host, address.port), family=family, backlog=1024)
    except OSError as error:
        cause = str(error.strerror).partition(" (")[0]
        raise UserError(f"cannot listen on {address}: {cause}; change {flag}") from None
    # Inherited by each connection. Without it a reply's body waits 40 ms behind its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def check_is_free(settings: Settings) -> None:
    """Ahead of listening, since gRPC's own error does not say why it cannot."""
    with ExitStack() as held:
        if settings.grpc.port is None:
            check_unix_socket_is_free(settings.grpc.host)
        else:
            held.enter_context(listen("--grpc", settings.grpc))
        held.enter_context(listen("--http", settings.http))
        held.enter_context(listen("--metrics", settings.metrics))


def check_backend_is_set(settings: Settings, backend: Backend | None) -> None:
    if settings.require_backend and not backend:
        raise UserError("--require-backend is set, but OTEL_EXPORTER_OTLP_ENDPOINT is not")


class Sidecar:
    """Listens from construction until `close`."""

    def __init__(self, settings: Settings, backend: Backend | None) -> None:
        check_backend_is_set(settings, backend)
        with ExitStack() as running:
            self._start(settings, backend, running)
            self._running = running.pop_all()

    def _start(self, settings: Settings, backend: Backend | None, running: ExitStack) -> None:
        check_is_free(settings)
        http_socket = running.enter_context(listen("--http", settings.http))
        metrics_socket = running.enter_context(listen("--metrics", settings.metrics))
        self.journal = journal = Journal(settings.data_dir, settings.max_disk, embedded=not backend)
        running.callback(journal.close)
        exporter = Exporter(journal, connect(backend)) if backend else None
        if exporter:
            exporter.start()
            running.callback(exporter.drain, _DRAIN_SECONDS)
        policy = Policy(settings.content, settings.allowed_attributes, settings.redact)
        spool = SpoolFolders(settings.spool_dir, journal.id) if settings.sweeps_spool else None
        ingest = Ingest(journal, policy, spool=spool)
        running.callback(ingest.close)
        sweeper = Sweeper(spool, ingest) if spool else None
        running.callback(Upkeep(journal, ingest, sweeper, settings.host_timeout).close)

        # All listeners share one event loop, on a thread of its own.
        portal = running.enter_context(start_blocking_portal())
        portal.call(_throttle_loop_errors)

        def serve(server: AbstractAsyncContextManager[T]) -> T:
            return running.enter_context(portal.wrap_async_context_manager(server))

        uploads, files = Uploads(), resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        grpc_address = serve(
            grpc_receiver.serving(settings, ingest, uploads, min(files // 4, 2048))
        )
        http_address = Address(settings.http.host, http_socket.getsockname()[1])
        if spool:
            spool.listen_at([grpc_address, http_address])
        self.grpc = str(grpc_address)

        overview = Overview(journal, ingest, backend, exporter, self.grpc)
        api = ReadApi(journal, overview, settings.trace_url)
        http_app = HttpReceiver(ingest, Access(settings), uploads).app(api.routes(), page_routes())
        tls = (
            Tls(settings.tls_cert, settings.tls_key)
            if settings.tls_cert and settings.tls_key
            else None
        )
        serve(web_server.serving(http_app, http_socket, tls, min(files // 4, 256)))
        self.url = f"{'https' if tls else 'http'}://{http_address}"

        health = exporter.health if exporter else None
        collector = SidecarCollector(
            journal, ingest.writer.totals, ingest.plugins, ingest.refused_requests, health
        )
        probes = probes_app(collector, journal, ingest.is_alive, local=settings.metrics.is_local)
        serve(web_server.serving(probes, metrics_socket, None, _MAX_SCRAPERS))
        metrics_address = Address(settings.metrics.host, metrics_socket.getsockname()[1])
        self.metrics_url = f"http://{metrics_address}/metrics"

    def close(self) -> None:
        self._running.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def _throttle_loop_errors() -> None:
    """Out of files, asyncio would log a traceback for every connection that it cannot accept."""
    log = ThrottledLog()

    def report(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        error = context.get("exception")
        if not isinstance(error, Refused):  # Its client has left.
            cause = error.strerror if isinstance(error, OSError) else type(error).__name__
            log.warn(str(cause), f"a connection failed: {cause}")

    asyncio.get_running_loop().set_exception_handler(report)
