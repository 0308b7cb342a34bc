"""An HTTP server that idle or endless connections cannot exhaust."""

import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any, NamedTuple

import anyio
import uvicorn
from starlette.applications import Starlette
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

GRACE_SECONDS = 1
_MAX_HEAD_BYTES = 64 * 1024
_ACCEPTS_AT_ONCE = 128


class Tls(NamedTuple):
    cert: Path
    key: Path


def _protocol(max_connections: int) -> type[HttpToolsProtocol]:
    # Those with no request under way, the longest idle first.
    idle: dict[HttpToolsProtocol, None] = {}
    every: set[HttpToolsProtocol] = set()

    class Bounded(HttpToolsProtocol):
        """uvicorn times a connection only after its first answer, and takes heads of any size."""

        head_bytes = 0

        def connection_made(self, transport: Any) -> None:
            super().connection_made(transport)
            every.add(self)
            idle[self] = None
            if len(every) > max_connections:
                oldest = next(iter(idle))
                del idle[oldest]
                every.remove(oldest)
                oldest.transport.abort()

        def connection_lost(self, error: Exception | None) -> None:
            every.discard(self)
            idle.pop(self, None)
            super().connection_lost(error)

        def data_received(self, data: bytes) -> None:
            if self.head_bytes > _MAX_HEAD_BYTES:
                return self.transport.abort()
            if self.head_bytes >= 0:
                self.head_bytes += len(data)
            super().data_received(data)

        def on_headers_complete(self) -> None:
            self.head_bytes = -1
            super().on_headers_complete()

        def on_message_complete(self) -> None:
            # Only now: a connection that stalls within its body is as good as idle.
            self.head_bytes = 0
            if self.cycle and not self.cycle.response_complete:
                idle.pop(self, None)
            super().on_message_complete()

        def on_response_complete(self) -> None:
            if self in every:
                idle.pop(self, None)
                idle[self] = None
            super().on_response_complete()

    return Bounded


@asynccontextmanager
async def serving(
    app: Starlette, listener: socket.socket, tls: Tls | None, max_connections: int
) -> AsyncIterator[None]:
    config = uvicorn.Config(
        app,
        http=_protocol(max_connections),
        ws="none",
        lifespan="off",
        log_config=None,
        log_level="error",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        date_header=False,
        backlog=_ACCEPTS_AT_ONCE,
        # Longer than a heartbeat, so that plugins keep their connection.
        timeout_keep_alive=30,
        timeout_graceful_shutdown=GRACE_SECONDS,
        ssl_certfile=tls.cert if tls else None,
        ssl_keyfile=tls.key if tls else None,
    )
    server = _Server(config)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(server.serve, [listener])
        await server.listening.wait()
        # The kernel may hold more than we take at once.
        listener.listen(socket.SOMAXCONN)
        try:
            yield
        finally:
            server.stopping.set()


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config) -> None:
        super().__init__(config)
        self.listening = anyio.Event()
        self.stopping = anyio.Event()

    async def main_loop(self) -> None:
        """uvicorn's own wakes ten times a second, which is most of what an idle sidecar costs."""
        self.listening.set()
        await self.stopping.wait()
