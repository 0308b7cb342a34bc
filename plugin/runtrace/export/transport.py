"""One gRPC connection to the sidecar: unary calls over HTTP/2 on a plain socket.

Not grpcio. Its native threads and poller survive a `fork` only by luck, even with every channel
closed: children hang, or steal their parent's replies. A socket has no such state.
"""

import socket
import struct
from contextlib import suppress
from dataclasses import dataclass, field
from time import monotonic
from typing import Any
from urllib.parse import SplitResult, urlsplit

from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection

from runtrace.contract.addresses import EXPORT_METHOD
from runtrace.contract.refusals import Refused, TooLarge, Unauthorized, Unavailable
from runtrace.v1 import runtrace_pb2 as pb

_OK, _RESOURCE_EXHAUSTED, _UNIMPLEMENTED, _UNAUTHENTICATED = b"0", b"8", b"12", b"16"
_PREFIX = struct.Struct(">BI")  # Of each message: whether it is compressed, and its length.
_ENDINGS = (events.StreamEnded, events.StreamReset)
# The headers are constants, so checking them on each call would be waste.
_CONFIG = H2Configuration(
    validate_outbound_headers=False,
    normalize_outbound_headers=False,
    validate_inbound_headers=False,
    normalize_inbound_headers=False,
)


@dataclass(frozen=True)
class Target:
    endpoint: str
    """HOST:PORT, https://HOST:PORT or unix:PATH."""
    timeout: float
    token: str | None = field(default=None, repr=False)
    ca_file: str | None = None

    @property
    def url(self) -> SplitResult:
        if self.endpoint.startswith("unix:"):
            return urlsplit("http://localhost")
        return urlsplit(self.endpoint if "://" in self.endpoint else f"http://{self.endpoint}")

    @property
    def scheme(self) -> str:
        return "https" if self.ca_file else self.url.scheme

    def headers(self) -> list[tuple[str, str]]:
        return [
            (":method", "POST"),
            (":scheme", self.scheme),
            (":path", EXPORT_METHOD),
            (":authority", self.url.netloc),
            ("content-type", "application/grpc"),
            ("te", "trailers"),
            *([("authorization", f"Bearer {self.token}")] if self.token else []),
        ]

    def connect(self) -> socket.socket:
        """Always directly: a sidecar is never on the far side of a proxy."""
        if self.endpoint.startswith("unix:"):
            connection = socket.socket(socket.AF_UNIX)
            try:
                connection.settimeout(self.timeout)
                connection.connect(self.endpoint.removeprefix("unix:").removeprefix("//"))
            except OSError:
                connection.close()
                raise
        else:
            port = self.url.port or (443 if self.scheme == "https" else 4327)
            connection = socket.create_connection((self.url.hostname, port), self.timeout)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if self.scheme != "https":
            return connection
        import ssl

        with connection:
            context = ssl.create_default_context(cafile=self.ca_file)
            context.set_alpn_protocols(["h2"])
            return context.wrap_socket(connection, server_hostname=self.url.hostname)


class Connection:
    """Used by one thread, though any may `hang_up`."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._socket: socket.socket | None = None

    def export(self, request: bytes) -> pb.ExportResponse:
        """Raises TooLarge if the request should be split, or another Refused to try it later."""
        try:
            headers, body = self._call(_PREFIX.pack(0, len(request)) + request)
            if headers.get(b"grpc-status") == _OK and body:
                return pb.ExportResponse.FromString(body[_PREFIX.size :])
            refusal = self._explain(headers.get(b"grpc-status"))
        except Exception as error:
            refusal = Unavailable(
                f"{self._where()} does not answer ({type(error).__name__}); check that `runtrace "
                "serve` is running, that this is its --grpc address, and that both agree on TLS"
            )
        self.close()
        raise refusal

    def _call(self, message: bytes) -> tuple[dict[Any, Any], bytes]:
        deadline = monotonic() + self._target.timeout
        if not self._socket:
            self._socket = self._target.connect()
            self._headers = self._target.headers()
            self._h2 = H2Connection(_CONFIG)
            self._h2.initiate_connection()
        connection, h2 = self._socket, self._h2
        stream = h2.get_next_available_stream_id()
        h2.send_headers(stream, self._headers)
        headers: dict[Any, Any] = {}
        body = b""
        while (time_left := deadline - monotonic()) > 0:
            while message and (window := h2.local_flow_control_window(stream)) > 0:
                size = min(window, h2.max_outbound_frame_size)
                h2.send_data(stream, message[:size], end_stream=size >= len(message))
                message = memoryview(message)[size:]  # type: ignore[assignment]
            connection.settimeout(time_left)
            if outgoing := h2.data_to_send():
                connection.sendall(outgoing)
            if not (incoming := connection.recv(65536)):
                raise ConnectionResetError
            for event in h2.receive_data(incoming):
                if isinstance(event, events.ResponseReceived | events.TrailersReceived):
                    headers.update(event.headers or ())
                elif isinstance(event, events.DataReceived):
                    body += event.data or b""
                    h2.acknowledge_received_data(event.flow_controlled_length or 0, stream)
                elif isinstance(event, _ENDINGS) and event.stream_id == stream:
                    return headers, body
        raise TimeoutError

    def _explain(self, status: bytes | None) -> Refused:
        if status == _RESOURCE_EXHAUSTED:
            return TooLarge("too large for the sidecar")
        if status == _UNAUTHENTICATED:
            return Unauthorized(
                f"{self._where()} refuses the token; set RUNTRACE_TOKEN to its --token"
            )
        if status == _UNIMPLEMENTED:
            return Unavailable(f"{self._where()} is another gRPC service; use its --grpc address")
        return Unavailable(f"{self._where()} cannot take runs now; see its log")

    def _where(self) -> str:
        return f"the sidecar at {self._target.endpoint.rpartition('@')[2]}"

    def hang_up(self) -> None:
        """End any call that is in flight."""
        if connection := self._socket:
            with suppress(OSError):
                socket.socket.shutdown(connection, socket.SHUT_RDWR)

    def close(self) -> None:
        """Safe in a forked child, where it leaves the parent's connection alone."""
        connection, self._socket = self._socket, None
        if connection:
            with suppress(OSError):
                connection.close()
