"""One gRPC connection to the sidecar: unary calls over HTTP/2 on a plain socket.

Not grpcio. Its native threads and poller survive a `fork` only by luck, even with every channel
closed: children hang, or steal their parent's replies. A socket has no such state.
"""

import codecs
import importlib
import os
import re
import select
import socket
import struct
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from time import monotonic
from typing import Any
from urllib.parse import SplitResult, urlsplit

from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection

from runtrace.contract import spool
from runtrace.contract.addresses import EXPORT_METHOD
from runtrace.contract.refusals import Refused, TooLarge, Unauthorized, Unavailable
from runtrace.recorder.host_safety import reraise_if_hosts
from runtrace.v1 import runtrace_pb2 as pb

_OK, _RESOURCE_EXHAUSTED, _UNIMPLEMENTED, _UNAUTHENTICATED = b"0", b"8", b"12", b"16"
_TOO_LARGE = re.compile(rb"(too|message)( |%20)large")
"""How gRPC servers word their own limit. Any other RESOURCE_EXHAUSTED is a rate limit."""
_PREFIX = struct.Struct(">BI")  # Of each message: whether it is compressed, and its length.
_FRAME_HEADER_BYTES, _GOAWAY = 9, 7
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

    @property
    def _socket_path(self) -> str:
        return self.endpoint.removeprefix("unix:").removeprefix("//")

    @property
    def _port(self) -> int:
        return self.url.port or (443 if self.scheme == "https" else 4327)

    def prepare(self) -> str:
        """Import what connecting needs. Returns the folder in the spool, or "" if there is none.

        Our threads must import nothing: a child that is forked meanwhile inherits half a module.
        """
        codecs.lookup("idna")
        try:
            if self.scheme == "https":
                importlib.import_module("ssl")
            if not hasattr(os, "getuid"):  # The spool rests on POSIX's owners and deletion.
                return ""
            if self.endpoint.startswith("unix:"):
                return spool.unix_folder_name(self._socket_path)
            return spool.tcp_folder_name(self.url.hostname or "", self._port)
        except (ImportError, ValueError) as error:  # The log will say that nothing answers.
            reraise_if_hosts(error)
            return ""

    @cached_property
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
                connection.connect(self._socket_path)
            except OSError:
                connection.close()
                raise
        else:
            connection = socket.create_connection((self.url.hostname, self._port), self.timeout)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if self.scheme != "https":
            return connection
        import ssl

        with connection:
            context = ssl.create_default_context(cafile=self.ca_file)
            context.set_alpn_protocols(["h2"])
            return context.wrap_socket(connection, server_hostname=self.url.hostname)


@dataclass
class _Answer:
    headers: dict[Any, Any] = field(default_factory=dict)
    body: bytes = b""
    is_complete: bool = False


class _Session:
    """The HTTP/2 state of one socket."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self.is_going_away = False
        self._h2 = H2Connection(_CONFIG)
        self._h2.initiate_connection()
        self._unread = b""

    def call(self, headers: list[tuple[str, str]], message: bytes, deadline: float) -> _Answer:
        h2, answer, unsent = self._h2, _Answer(), memoryview(message)
        stream = h2.get_next_available_stream_id()
        h2.send_headers(stream, headers)
        while not answer.is_complete:
            if (time_left := deadline - monotonic()) <= 0:
                raise TimeoutError
            while unsent and (window := h2.local_flow_control_window(stream)) > 0:
                size = min(window, h2.max_outbound_frame_size)
                h2.send_data(stream, unsent[:size], end_stream=size >= len(unsent))
                unsent = unsent[size:]
            self.socket.settimeout(time_left)
            if outgoing := h2.data_to_send():
                with suppress(ConnectionError):  # A proxy may have answered early, and hung up.
                    self.socket.sendall(outgoing)
            self._receive(stream, answer)
        return answer

    def _receive(self, stream: int, answer: _Answer) -> None:
        if not (incoming := self.socket.recv(65536)):
            raise ConnectionResetError
        for event in self._h2.receive_data(self._without_goaway(incoming, stream)):
            if isinstance(event, events.ResponseReceived | events.TrailersReceived):
                answer.headers.update(event.headers or ())
            elif isinstance(event, events.DataReceived):
                answer.body += event.data or b""
                self._h2.acknowledge_received_data(event.flow_controlled_length or 0, stream)
            elif isinstance(event, _ENDINGS) and event.stream_id == stream:
                answer.is_complete = True

    def _without_goaway(self, incoming: bytes, stream: int) -> bytes:
        """h2 refuses every frame after a GOAWAY, though the answer to our call may yet follow."""
        unread, frames = self._unread + incoming, []
        while len(unread) >= (size := _FRAME_HEADER_BYTES + int.from_bytes(unread[:3])):
            frame, unread = unread[:size], unread[size:]
            if frame[3] != _GOAWAY:
                frames.append(frame)
                continue
            self.is_going_away = True
            last_stream = int.from_bytes(frame[_FRAME_HEADER_BYTES:][:4]) & 0x7FFF_FFFF
            if last_stream < stream:
                raise ConnectionResetError
        if len(unread) > _FRAME_HEADER_BYTES and size > _FRAME_HEADER_BYTES + 2**14:
            raise ConnectionAbortedError  # It is not HTTP/2, whose frames to us are never so long.
        self._unread = unread
        return b"".join(frames)


class Connection:
    """Used by one thread at a time, though any may `hang_up` or ask if the sidecar has."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._session: _Session | None = None
        self._is_ended = False

    def export(self, request: bytes) -> pb.ExportResponse:
        """Raises TooLarge if the request should be split, or another Refused to try it later."""
        self._is_ended = False
        try:
            answer = self._call(_PREFIX.pack(0, len(request)) + request)
            if answer.headers.get(b"grpc-status") == _OK and answer.body:
                return pb.ExportResponse.FromString(answer.body[_PREFIX.size :])
            refusal = self._explain(answer.headers)
        except Exception as error:
            refusal = Unavailable(
                f"{self._where()} does not answer ({type(error).__name__}); check that `runtrace "
                "serve` is running, that this is its --grpc address, and that both agree on TLS"
            )
        self.close()
        raise refusal

    def _call(self, message: bytes) -> _Answer:
        deadline = monotonic() + self._target.timeout
        if self._session:
            try:
                return self._call_in(self._session, message, deadline)
            except OSError as error:  # If it closed while idle, that says nothing of the sidecar.
                if self._is_ended or isinstance(error, TimeoutError):
                    raise
                self.close()
        self._session = _Session(self._target.connect())
        return self._call_in(self._session, message, deadline)

    def _call_in(self, session: _Session, message: bytes, deadline: float) -> _Answer:
        answer = session.call(self._target.headers, message, deadline)
        if session.is_going_away:
            self.close()
        return answer

    def _explain(self, headers: dict[bytes, bytes]) -> Refused:
        status, http_status = headers.get(b"grpc-status"), headers.get(b":status", b"200")
        says_too_large = headers.get(b"runtrace-refusal") == b"too_large" or _TOO_LARGE.search(
            headers.get(b"grpc-message", b"").lower()
        )
        if http_status == b"413" or (status == _RESOURCE_EXHAUSTED and says_too_large):
            return TooLarge("too large for the sidecar, or for a proxy before it")
        if status == _UNAUTHENTICATED or http_status == b"401":
            return Unauthorized(
                f"{self._where()} refuses the token; set RUNTRACE_TOKEN to its --token"
            )
        if status == _RESOURCE_EXHAUSTED or http_status == b"429":
            return Unavailable(f"{self._where()} is behind a rate limit")
        if http_status != b"200" and http_status.isdigit():
            return Unavailable(f"a proxy before {self._where()} answers {int(http_status)}")
        if status == _UNIMPLEMENTED:
            return Unavailable(f"{self._where()} is another gRPC service; use its --grpc address")
        return Unavailable(f"{self._where()} cannot take runs now; see its log")

    def _where(self) -> str:
        return f"the sidecar at {self._target.endpoint.rpartition('@')[2]}"

    def has_hung_up(self) -> bool:
        session = self._session
        if not (session and hasattr(select, "poll")) or (descriptor := session.socket.fileno()) < 0:
            return False
        poll = select.poll()
        poll.register(descriptor, getattr(select, "POLLRDHUP", select.POLLHUP))
        return bool(poll.poll(0))

    def hang_up(self) -> None:
        """End any call that is in flight."""
        self._is_ended = True
        if session := self._session:
            try:
                socket.socket.shutdown(session.socket, socket.SHUT_RDWR)
            except OSError as error:
                reraise_if_hosts(error)

    def close(self) -> None:
        """Safe in a forked child, where it leaves the parent's connection alone."""
        session, self._session = self._session, None
        if session:
            with suppress(OSError):
                session.socket.close()
