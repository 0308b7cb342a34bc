"""Assembles the sidecar, and takes it down in the order that loses nothing."""

import asyncio
import socket
import threading
from contextlib import ExitStack
from typing import Self

import uvicorn
from starlette.applications import Starlette

from runtrace.contract.policy import Policy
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
from runtrace_sidecar.receivers.access import Access
from runtrace_sidecar.receivers.grpc_receiver import GrpcReceiver, check_unix_socket_is_free
from runtrace_sidecar.receivers.http_receiver import HttpReceiver
from runtrace_sidecar.settings import Address, Settings

_DOOR_GRACE_SECONDS = 1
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
        with ExitStack() as parts:
            self._start(settings, backend, parts)
            self._parts = parts.pop_all()

    def _start(self, settings: Settings, backend: Backend | None, parts: ExitStack) -> None:
        check_is_free(settings)
        http_socket = parts.enter_context(listen("--http", settings.http))
        metrics_socket = parts.enter_context(listen("--metrics", settings.metrics))
        self.journal = journal = Journal(settings.data_dir, settings.max_disk)
        parts.callback(journal.close)
        exporter = Exporter(journal, connect(backend)) if backend else None
        if exporter:
            exporter.start()
            parts.callback(exporter.drain, _DRAIN_SECONDS)
        policy = Policy(settings.content, settings.allowed_attributes, settings.redact)
        spool = SpoolFolders(settings.spool_dir, journal.id) if settings.sweeps_spool else None
        ingest = Ingest(journal, policy, embedded=not backend, spool=spool)
        parts.callback(ingest.close)
        sweeper = Sweeper(spool, ingest) if spool else None
        parts.callback(Upkeep(journal, ingest, sweeper, settings.host_timeout).close)
        grpc_receiver = GrpcReceiver(settings, ingest)
        parts.callback(grpc_receiver.close, _DOOR_GRACE_SECONDS)
        http_address = Address(settings.http.host, http_socket.getsockname()[1])
        if spool:
            spool.listen_at([grpc_receiver.address, http_address])

        self.grpc = str(grpc_receiver.address)
        overview = Overview(journal, ingest, backend, exporter, self.grpc)
        api = ReadApi(journal, overview, settings.trace_url)
        http_app = HttpReceiver(ingest, Access(settings)).app(api.routes(), page_routes())
        collector = SidecarCollector(
            journal,
            ingest.writer.totals,
            ingest.plugins,
            ingest.refused_requests,
            exporter.health if exporter else None,
        )
        metrics_app = probes_app(
            collector, journal, ingest.is_alive, local=settings.metrics.is_local
        )
        self._web_servers = {
            _web_server(http_app, settings): http_socket,
            _web_server(metrics_app, None): metrics_socket,
        }
        self._web_thread = threading.Thread(
            target=asyncio.run, args=[self._serve_web()], name="http", daemon=True
        )
        self._web_thread.start()
        parts.callback(self._stop_web)

        scheme = "https" if settings.tls_cert else "http"
        self.url = f"{scheme}://{http_address}"
        self.metrics_url = (
            f"http://{Address(settings.metrics.host, metrics_socket.getsockname()[1])}/metrics"
        )

    async def _serve_web(self) -> None:
        await asyncio.gather(*(s.serve([listener]) for s, listener in self._web_servers.items()))

    def _stop_web(self) -> None:
        for server in self._web_servers:
            server.should_exit = True
        self._web_thread.join(2 * _DOOR_GRACE_SECONDS)

    def close(self) -> None:
        self._parts.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def _web_server(app: Starlette, tls: Settings | None) -> uvicorn.Server:
    config = uvicorn.Config(
        app,
        http="httptools",
        ws="none",
        lifespan="off",
        log_config=None,
        log_level="error",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        # Longer than a heartbeat, so that plugins keep their connection.
        timeout_keep_alive=30,
        timeout_graceful_shutdown=_DOOR_GRACE_SECONDS,
        ssl_certfile=tls.tls_cert if tls else None,
        ssl_keyfile=tls.tls_key if tls else None,
    )
    config.load()
    return uvicorn.Server(config)
