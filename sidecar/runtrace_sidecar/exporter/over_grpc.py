"""OTLP over gRPC."""

import re
import threading
from collections import Counter

import grpc
from google.protobuf.message import DecodeError
from google.rpc.error_details_pb2 import RetryInfo
from google.rpc.status_pb2 import Status
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

from runtrace import __version__
from runtrace_sidecar.exporter.backend import Backend
from runtrace_sidecar.exporter.outcomes import Cause, Refusal, connection_cause, read_success

_EXPORT = "/opentelemetry.proto.collector.trace.v1.TraceService/Export"
_CAUSES = {
    "CANCELLED": Cause.BUSY,
    "ABORTED": Cause.BUSY,
    "OUT_OF_RANGE": Cause.BUSY,
    "DATA_LOSS": Cause.BUSY,
    "DEADLINE_EXCEEDED": Cause.TIMEOUT,
    "RESOURCE_EXHAUSTED": Cause.QUOTA,
    "INVALID_ARGUMENT": Cause.BAD_DATA,
    "UNAUTHENTICATED": Cause.UNAUTHORIZED,
    "PERMISSION_DENIED": Cause.UNAUTHORIZED,
    "UNIMPLEMENTED": Cause.NOT_FOUND,
}
# How gRPC's own client begins an error. Any other UNAVAILABLE has come from the backend.
_OF_THE_CONNECTION = re.compile(
    r"failed to connect|dns resolution|errors resolving|socket closed|connection (reset|timed out)"
    r"|(recv|send)msg|stream removed|end of tcp stream|goaway|.{0,40}\bping timeout",
    re.IGNORECASE,
)
_OF_SIZE = re.compile(r"too[ _](large|big)|larger than|(message|request) size", re.IGNORECASE)
_NEEDS_A_NEW_CHANNEL = (Cause.UNREACHABLE, Cause.TIMEOUT, Cause.CERTIFICATE, Cause.TLS)


class GrpcTransport:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._channel: grpc.Channel | None = None
        self._calls = Counter[grpc.Channel]()
        self._lock = threading.Lock()

    def close(self) -> None:
        if self._channel:
            self._channel.close()

    def send(self, request: bytes) -> Refusal | None:
        with self._lock:
            channel = self._channel = self._channel or self._connect()
            self._calls[channel] += 1
        refusal = None
        try:
            refusal = self._call(channel, request)
            return refusal
        finally:
            # A new channel connects when we retry, not when gRPC's own backoff says.
            self._release(channel, retire=bool(refusal and refusal.cause in _NEEDS_A_NEW_CHANNEL))

    def _release(self, channel: grpc.Channel, *, retire: bool) -> None:
        """A retired channel is closed after its last call."""
        with self._lock:
            self._calls[channel] -= 1
            if retire and channel is self._channel:
                self._channel = None
            if channel is not self._channel and not self._calls[channel]:
                del self._calls[channel]
                channel.close()

    def _call(self, channel: grpc.Channel, request: bytes) -> Refusal | None:
        headers = self._backend.current_headers()
        call: grpc.UnaryUnaryMultiCallable[bytes, bytes] = channel.unary_unary(_EXPORT)
        try:
            reply = call(
                request,
                timeout=self._backend.timeout,
                metadata=tuple(
                    (name, value.encode("latin-1") if name.endswith("-bin") else value)
                    for name, value in headers.items()
                ),
                compression=grpc.Compression.Gzip if self._backend.gzip else None,
            )
            return read_success(ExportTraceServiceResponse.FromString(reply), headers)
        except grpc.RpcError as error:
            return _classify(error)
        except DecodeError:
            return Refusal(Cause.NOT_OTLP)

    def _connect(self) -> grpc.Channel:
        backend = self._backend
        secure = backend.url.scheme == "https"
        port = "" if backend.url.port else ":443" if secure else ":4317"
        target = backend.target or backend.authority + port
        proxy = backend.proxy()  # gRPC itself reads only the lower-case variables.
        options = [
            ("grpc.primary_user_agent", f"runtrace-sidecar/{__version__} (Python)"),
            ("grpc.use_local_subchannel_pool", 1),
            ("grpc.http_proxy", proxy) if proxy else ("grpc.enable_http_proxy", 0),
        ]
        if not secure:
            return grpc.insecure_channel(target, options)
        files = (backend.certificate, backend.client_key, backend.client_certificate)
        credentials = grpc.ssl_channel_credentials(*(f.read_bytes() if f else None for f in files))
        return grpc.secure_channel(target, credentials, options)


def _classify(error: grpc.RpcError) -> Refusal:
    code, details, delay = error.code().name, error.details() or "", _retry_delay(error)
    if delay is not None and code in ("UNAVAILABLE", "RESOURCE_EXHAUSTED"):
        return Refusal(Cause.BUSY, code, delay)
    if code == "RESOURCE_EXHAUSTED" and _OF_SIZE.search(details):
        return Refusal(Cause.TOO_LARGE, code)
    if code == "UNAVAILABLE":
        is_ours = _OF_THE_CONNECTION.match(details)
        return Refusal(connection_cause(details) if is_ours else Cause.BUSY, code)
    if code == "INTERNAL" and "RST_STREAM" in details:  # Cut off, with no answer.
        return Refusal(Cause.UNREACHABLE, code)
    return Refusal(_CAUSES.get(code, Cause.ERROR), code)


def _retry_delay(error: grpc.RpcError) -> float | None:
    trailers: dict[str, bytes] = dict(error.trailing_metadata() or ())  # type: ignore[arg-type]
    info = RetryInfo()
    try:
        details = Status.FromString(trailers.get("grpc-status-details-bin", b"")).details
        if any(detail.Unpack(info) for detail in details):
            return float(info.retry_delay.ToNanoseconds() / 1e9)
    except DecodeError:
        pass
    return None
